#include "record/judge.h"

#include "record/mark.h"
#include "record/order.h"

// Names both remedies. The column's needs no privilege of the writers, and works on partitioned and inherited tables.
static char *order_remedies(const Table *table)
{
    const Column *time = table_column(table, ROLE_CREATED_AT);
    g_autofree char *name = table_column_sql(table, ROLE_CREATED_AT);
    const char *default_sql = time ? table_facts(table, time)->default_sql : NULL;
    bool can_mend = time && time->type == TYPE_TIMESTAMPTZ && !table_facts(table, time)->is_rounded &&
                    (order_is_start_time(table, time) || g_strcmp0(default_sql, "clock_timestamp()") == 0);
    g_autofree char *change =
        can_mend ? g_strdup_printf("ALTER %s SET DEFAULT clock_timestamp(), ALTER %s SET NOT NULL", name, name)
                 : g_strdup("ADD " ORDER_COLUMN " timestamptz NOT NULL DEFAULT clock_timestamp()");
    return g_strdup_printf("either run: ALTER SYSTEM SET track_commit_timestamp = on; then restart. "
                           "Or run: ALTER TABLE %s %s",
                           table->name, change);
}

bool judge_order(const Table *table, bool allow_unordered, GError **error)
{
    g_auto(Order) order = order_of(table);
    if (order.kind != ORDER_UNKNOWN || allow_unordered)
        return true;
    g_autofree char *remedies = order_remedies(table);
    return FAIL(error, ERROR_SETTINGS,
                "no column of %s gives the order of its rows, so events that are read from the table could overtake "
                "each other. To accept that, pass --allow-unordered-recovery to init. To prevent it, %s",
                table->name, remedies);
}

bool judge_has_poll_index(const Table *table, const Column *first)
{
    const Column *mark = table_column(table, ROLE_PUBLISHED_AT);
    const char *predicate = table_facts(table, first)->index_predicate;
    if (!predicate)
        return false;
    // An index on "NOT flag" lacks the rows whose flag is NULL.
    return table_facts(table, mark)->not_null || strstr(predicate, " IS NULL") || strstr(predicate, " IS NOT TRUE");
}

static void advise_on_polling(const Table *table, const Order *order, GPtrArray *notes)
{
    const Column *mark = table_column(table, ROLE_PUBLISHED_AT);
    bool indexed = false;
    for (size_t i = 0; i < table->layout.count; i++) {
        const Column *column = &table->layout.columns[i];
        indexed |= (!order->column || column == order->column) && judge_has_poll_index(table, column);
    }
    if (indexed)
        return;
    g_autofree char *first = quote_identifier((order->column ? order->column : mark)->name);
    g_autofree char *unpublished = mark_unpublished_sql(table);
    g_autoptr(GString) predicate = g_string_new(unpublished);
    g_string_replace(predicate, "OPERATOR(pg_catalog.=)", "=", 0);
    g_ptr_array_add(notes,
                    g_strdup_printf("polling reads the whole table unless it has an index; run: CREATE INDEX "
                                    "%sON %s (%s) WHERE %s",
                                    table->is_partitioned ? "" : "CONCURRENTLY ", table->name, first, predicate->str));
}

bool judge_advise(G_GNUC_UNUSED Db *db, const Table *table, GPtrArray *notes, G_GNUC_UNUSED GError **error)
{
    g_auto(Order) order = order_of(table);
    if (table_column(table, ROLE_PUBLISHED_AT))
        advise_on_polling(table, &order, notes);
    if (order.kind == ORDER_UNKNOWN) {
        g_autofree char *remedies = order_remedies(table);
        g_ptr_array_add(notes, g_strdup_printf("no column of %s gives the order of its rows, so events that are read "
                                               "from the table can overtake each other; %s",
                                               table->name, remedies));
    }
    return true;
}
