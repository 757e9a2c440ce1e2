// A table does not keep its rows in the order of their commits. But a writer holds its aggregate's lock from before the
// insert until the commit, so within an aggregate the order of inserts is the order of commits. These give it:
//
// 1. A column that is filled at the insert and is never NULL: from a sequence that hands out one value at a time, or
//    from clock_timestamp(). A sequence is better, as a clock can be set back and a writer may supply a time.
// 2. The commit's timestamp, if the server tracks those. Within a commit, cmin counts the statements, across
//    savepoints. A row from before the server began to track has none; such rows come first, in the order of 3.
//
// These do not: now(), which is taken before the lock; a rounded time; a local time, which repeats an hour each autumn;
// a cached or stepping sequence; whatever the application fills in; and xmin, as a transaction gets its id at its first
// write and a savepoint gets another. They only make 3, a guess, for which the user's consent is needed.
#include "record/order.h"

typedef struct {
    char *sql;
    const char *last; // a literal of its type that sorts after any other
} Key;

#define LAST_INTEGER "9223372036854775807"

static bool default_matches(const Table *table, const Column *column, const char *pattern)
{
    const char *sql = table_facts(table, column)->default_sql;
    return sql && g_regex_match_simple(pattern, sql, G_REGEX_CASELESS | G_REGEX_RAW, 0);
}

bool order_is_start_time(const Table *table, const Column *column)
{
    return default_matches(table, column, "\\b(now|(current_|local|transaction_|statement_)timestamp)\\b");
}

static bool is_counter(const Table *table, const Column *column)
{
    const ColumnFacts *facts = table_facts(table, column);
    return type_is_integer(column->type) && facts->counts_inserts && facts->not_null;
}

static bool is_clock(const Table *table, const Column *column)
{
    const ColumnFacts *facts = table_facts(table, column);
    if (!type_is_timestamp(column->type) || !facts->not_null || facts->is_rounded)
        return false;
    if (default_matches(table, column, "^clock_timestamp\\(\\)$"))
        return column->type == TYPE_TIMESTAMPTZ || !(table->format & VALUES_LOCAL_TIME);
    return column->type == TYPE_TIMESTAMP && default_matches(table, column,
                                                             "^(\\(clock_timestamp\\(\\) AT TIME ZONE 'UTC'::text\\)|"
                                                             "timezone\\('UTC'::text, clock_timestamp\\(\\)\\))$");
}

static const Column *column_named(const Table *table, const char *name)
{
    g_assert(table->layout.columns);
    int index = layout_find(table->layout, name);
    return index < 0 ? NULL : &table->layout.columns[index];
}

static const Column *integer_id(const Table *table)
{
    const Column *id = table_column(table, ROLE_EVENT_ID);
    if (!type_is_integer(id->type))
        id = column_named(table, "id");
    return id && type_is_integer(id->type) ? id : NULL;
}

static const Column *true_column(const Table *table)
{
    const Column *id = integer_id(table);
    const Column *created_at = table_column(table, ROLE_CREATED_AT);
    const Column *added = column_named(table, ORDER_COLUMN);
    if (id && is_counter(table, id))
        return id;
    if (created_at && is_clock(table, created_at))
        return created_at;
    if (added && is_clock(table, added))
        return added;
    for (size_t i = 0; i < table->layout.count; i++) {
        const Column *column = &table->layout.columns[i];
        if (is_counter(table, column) && column != table_column(table, ROLE_AGGREGATE_ID))
            return column;
    }
    return NULL;
}

static bool is_text(const Column *column)
{
    return column->type == TYPE_TEXT || column->type == TYPE_VARCHAR;
}

// created_at, if pg_catalog's operators can sort it.
static const Column *sortable_time(const Table *table)
{
    const Column *column = table_column(table, ROLE_CREATED_AT);
    if (!column)
        return NULL;
    bool is_number = type_is_integer(column->type) || column->type == TYPE_NUMERIC || column->type == TYPE_FLOAT8;
    return type_is_time(column->type) || is_number || is_text(column) ? column : NULL;
}

// A sequence that can be NULL is no proof, but a better guess than a time.
static const Column *guessed_column(const Table *table)
{
    const Column *time = sortable_time(table);
    const Column *id = integer_id(table);
    if (time && id && table_facts(table, id)->counts_inserts)
        return id;
    return time ? time : id;
}

const Column *order_rough_column(const Table *table)
{
    const Column *column = true_column(table);
    return column ? column : guessed_column(table);
}

static bool is_plain(const Table *table, const Column *column)
{
    return table_facts(table, column)->not_null && !is_text(column);
}

static Key column_key(const Table *table, const Column *column)
{
    g_autofree char *name = quote_identifier(column->name);
    const char *last = type_is_integer(column->type) ? LAST_INTEGER : "'infinity'";
    if (is_text(column)) // a printed time is short and in ASCII
        return (Key){
            g_strdup_printf("coalesce(substring(%s COLLATE \"C\" FROM '^[ -~]{0,64}'), '~') COLLATE \"C\"", name),
            "'~'"};
    return (Key){is_plain(table, column) ? g_steal_pointer(&name) : g_strdup_printf("coalesce(%s, %s)", name, last),
                 last};
}

static void add_key(Order *order, Key key, bool only_without_commit_time)
{
    if (only_without_commit_time) {
        g_autofree char *sql = key.sql;
        key.sql =
            g_strdup_printf("CASE WHEN pg_xact_commit_timestamp(xmin) IS NULL THEN %s ELSE %s END", sql, key.last);
    }
    g_ptr_array_add(order->keys, key.sql);
}

// The keys that guess the order of transactions. Those of one transaction have the same start time, whatever their
// xmin.
static void add_guess(Order *order, const Table *table, bool only_without_commit_time)
{
    const Column *first = guessed_column(table);
    const Column *id = integer_id(table);
    if (first)
        add_key(order, column_key(table, first), only_without_commit_time);
    if (first && order_is_start_time(table, first) && type_is_timestamp(first->type) &&
        !table_facts(table, first)->is_rounded)
        return;
    if (id && id != first)
        add_key(order, column_key(table, id), only_without_commit_time);
    add_key(order, (Key){g_strdup("-age(xmin)"), "0"}, only_without_commit_time);
}

Order order_of(const Table *table)
{
    Order order = {.column = true_column(table), .keys = g_ptr_array_new_with_free_func(g_free)};
    if (order.column) {
        order.kind = ORDER_BY_COLUMN;
        add_key(&order, column_key(table, order.column), false);
    } else if (table->has_commit_times) {
        order.kind = ORDER_BY_COMMIT_TIME;
        g_ptr_array_add(order.keys, g_strdup("coalesce(pg_xact_commit_timestamp(xmin), '-infinity')"));
        add_guess(&order, table, true);
    } else {
        order.kind = ORDER_UNKNOWN;
        order.column = guessed_column(table);
        add_guess(&order, table, false);
    }
    order.starts_plain = order.column && is_plain(table, order.column);

    // Ties go to the transaction and the statement. Within a statement, any column beats the row's place.
    const Column *id = integer_id(table);
    const Column *time = sortable_time(table);
    if (order.kind == ORDER_BY_COLUMN)
        g_ptr_array_add(order.keys, g_strdup("-age(xmin)"));
    g_ptr_array_add(order.keys, g_strdup("cmin::text::bigint"));
    if (id && id != order.column)
        add_key(&order, column_key(table, id), false);
    if (time && order.kind == ORDER_BY_COMMIT_TIME)
        add_key(&order, column_key(table, time), false);
    g_ptr_array_add(order.keys, g_strdup("tableoid"));
    g_ptr_array_add(order.keys, g_strdup("ctid"));
    return order;
}

void order_clear(Order *order)
{
    g_clear_pointer(&order->keys, g_ptr_array_unref);
}

char *order_by_sql(const Order *order)
{
    g_autofree char *column = order->column ? quote_identifier(order->column->name) : NULL;
    GString *sql = g_string_new(column ? column : order->keys->pdata[0]);
    for (guint i = 1; i < order->keys->len; i++)
        g_string_append_printf(sql, ", %s", (const char *)order->keys->pdata[i]);
    return g_string_free(sql, FALSE);
}
