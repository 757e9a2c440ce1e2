// The column of a polled table that says whether a row is published: a time that is NULL until then, or a flag.
//
// The SQL from here names the column alone, and qualifies every function and operator, so it means the same under any
// search_path. The caller frees it.
#pragma once

#include "record/table.h"

#define MARK_DOES_NOT_STICK                                                                                            \
    "a trigger on %s skips or undoes the update that marks a row as published; let that update through"

// Fails with ERROR_SETTINGS unless new rows are unpublished and can be marked.
bool mark_verify(Db *db, const Table *table, GError **error);
// Its two halves, for those who cannot wait for the server.
bool mark_request_verdict(Db *db, const Table *table, GError **error);
bool mark_read_verdict(Db *db, GError **error);

// A condition on the table's rows; NULL unless the table is polled.
char *mark_unpublished_sql(const Table *table);
// The same for any column of the table, which another slot may poll by.
char *mark_unpublished_by_sql(const Table *table, const Column *mark);
// For the SET clause of an UPDATE.
char *mark_assignment_sql(const Table *table);

// The column that tells how old a published row is. Fails with ERROR_SETTINGS if there is none.
const Column *mark_age_column(const Table *table, GError **error);

// The user's triggers and checks fire on our writes, and may count on the role's search_path. This statement restores
// it until the transaction ends.
char *role_path_sql(const Db *db);

// Marks every unpublished row as published.
bool mark_all_published(Db *db, const Table *table, GError **error);
