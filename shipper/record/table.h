// The outbox table as the catalog describes it now, with its columns bound to their roles.
#pragma once

#include "db/db.h"
#include "record/mapping.h"

typedef struct {
    const char *name; // schema-qualified and quoted
    uint32_t oid;
    Layout layout;
    Mapping *mapping;  // for rows that a query returns
    PGresult *catalog; // owns the names
} Table;

// Fails with ERROR_SETTINGS if there is no such table, or it lacks a column that events need.
Table *table_describe(Db *db, const Settings *settings, GError **error);
void table_free(Table *table);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Table, table_free)

// The column for a role, and its quoted name, which the caller frees. Both are NULL if there is none.
const Column *table_column(const Table *table, guint field);
char *table_column_sql(const Table *table, guint field);

// An ORDER BY list that comes as close to insertion order as the columns allow. The caller frees it.
char *table_order_sql(const Table *table);
// The quoted name of the list's first column; NULL if the table has nothing to order by. The caller frees it.
char *table_order_column_sql(const Table *table);
// Whether that column defaults to now(), which can precede the writer's lock on its aggregate.
bool table_orders_by_transaction_start(const Table *table);

// A condition that row `source` of the table may be the one that dead letter `letter` was made from. The caller frees
// it.
char *table_origin_sql(const Table *table);
