// The column of a polled table that says whether a row is published.
#pragma once

#include "record/table.h"

// A condition on the table's rows; NULL unless the table is polled. The caller frees it.
char *mark_unpublished_sql(const Table *table);

// Marks every unpublished row as published.
bool mark_all_published(Db *db, const Table *table, GError **error);
