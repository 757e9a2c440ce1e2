#include "record/table.h"

static const char describe_sql[] =
    "SELECT c.oid, format('%I.%I', n.nspname, c.relname), a.attname, base.oid, base.unprintable,"
    "       format_type(base.oid, -1),"
    "       (SELECT pg_get_expr(adbin, 0) ~* '\\m(now|(current_|local|transaction_)timestamp)\\M'"
    "        FROM pg_attrdef WHERE adrelid = c.oid AND adnum = a.attnum AND a.attgenerated = ''),"
    "       EXISTS (SELECT FROM pg_depend d JOIN pg_sequence s ON s.seqrelid = d.objid"
    "               WHERE d.classid = c.tableoid AND d.refclassid = c.tableoid AND d.refobjid = c.oid"
    "                 AND d.refobjsubid = a.attnum AND s.seqincrement = 1 AND s.seqcache = 1)"
    " FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
    " JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped,"
    " LATERAL (WITH RECURSIVE chain AS ("
    "            SELECT t.* FROM pg_type t WHERE t.oid = a.atttypid"
    "            UNION ALL SELECT t.* FROM chain JOIN pg_type t ON t.oid = chain.typbasetype)"
    "          SELECT oid, typcategory IN ('A', 'C', 'R') AS unprintable FROM chain WHERE typtype <> 'd') base"
    " WHERE c.oid = $1::oid AND c.relkind IN ('r', 'p') ORDER BY a.attnum";

enum {
    TYPE_NAME_COLUMN = 5,
    DEFAULTS_TO_TRANSACTION_START,
    COUNTS_INSERTS,
};

Table *table_describe(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(GError) cause = NULL;
    g_autoptr(Table) table = g_new0(Table, 1);
    if (db_find_relation(db, settings->table, &table->oid, &cause))
        table->catalog = db_query(db, describe_sql, PARAMS(integer_digits(table->oid).text), &cause);
    if (cause && cause->domain != DB_ERROR) {
        g_propagate_error(error, g_steal_pointer(&cause));
        return NULL;
    }
    if (cause)
        return FAIL_NULL(error, ERROR_SETTINGS, "cannot find table %s: %s; check --table", settings->table,
                         cause->message);
    int count = PQntuples(table->catalog);
    if (count == 0)
        return FAIL_NULL(
            error, ERROR_SETTINGS, "table %s does not exist in database %s; %s", settings->table, PQdb(db->conn),
            g_str_equal(settings->table, DEFAULT_TABLE) ? "run outbox-shipper init, or name yours with --table"
                                                        : "check --table, and double-quote a name that has capitals");

    Column *columns = g_new(Column, (size_t)count);
    for (int i = 0; i < count; i++)
        columns[i] = (Column){db_text(table->catalog, i, 2), (uint32_t)db_integer(table->catalog, i, 3),
                              db_bool(table->catalog, i, 4)};
    table->name = db_text(table->catalog, 0, 1);
    table->layout = (Layout){columns, (size_t)count};
    ValueFormat format = db_passes_any_bytes(db) ? VALUES_UNCHECKED : VALUES_PLAIN;
    table->mapping = mapping_new(settings, table->layout, NULL, format, &cause);
    if (!table->mapping)
        return FAIL_NULL(error, ERROR_SETTINGS, "%s: %s", table->name, cause->message);
    return g_steal_pointer(&table);
}

void table_free(Table *table)
{
    g_clear_pointer(&table->mapping, mapping_free);
    g_free((void *)table->layout.columns);
    PQclear(table->catalog);
    g_free(table);
}

const Column *table_column(const Table *table, guint field)
{
    int index = mapping_column(table->mapping, field);
    return index < 0 ? NULL : &table->layout.columns[index];
}

static char *column_sql(const Table *table, int index)
{
    return index < 0 ? NULL : quote_identifier(table->layout.columns[index].name);
}

char *table_column_sql(const Table *table, guint field)
{
    return column_sql(table, mapping_column(table->mapping, field));
}

// Its index in the layout, or -1.
static int integer_id(const Table *table)
{
    if (type_is_integer(table_column(table, ROLE_EVENT_ID)->type))
        return mapping_column(table->mapping, ROLE_EVENT_ID);
    int id = layout_find(table->layout, "id");
    return id >= 0 && type_is_integer(table->layout.columns[id].type) ? id : -1;
}

// A time from now() is taken before the writer has its aggregate's lock, so a serial id is the truer order.
static int order_column(const Table *table)
{
    int time = mapping_column(table->mapping, ROLE_CREATED_AT);
    int id = integer_id(table);
    bool id_is_truer = time >= 0 && id >= 0 && db_bool(table->catalog, time, DEFAULTS_TO_TRANSACTION_START) &&
                       db_bool(table->catalog, id, COUNTS_INSERTS);
    return time < 0 || id_is_truer ? id : time;
}

char *table_order_column_sql(const Table *table)
{
    return column_sql(table, order_column(table));
}

bool table_orders_by_transaction_start(const Table *table)
{
    return order_column(table) >= 0 && db_bool(table->catalog, order_column(table), DEFAULTS_TO_TRANSACTION_START);
}

// Ties in time fall to the id; without one to the transaction, statement and place.
char *table_order_sql(const Table *table)
{
    g_autofree char *time = order_column(table) == integer_id(table) ? NULL : table_order_column_sql(table);
    g_autofree char *id = column_sql(table, integer_id(table));
    return g_strconcat(time ? time : "", time ? ", " : "", id ? id : "age(xmin) DESC, cmin::text::bigint, ctid", NULL);
}

static const char *type_name(const Table *table, Role role)
{
    return db_text(table->catalog, mapping_column(table->mapping, role), TYPE_NAME_COLUMN);
}

// The dead letter's side is the one that is cast, so that the table's primary key can serve.
char *table_origin_sql(const Table *table)
{
    g_autofree char *id = table_column_sql(table, ROLE_EVENT_ID);
    g_autofree char *created_at = table_column_sql(table, ROLE_CREATED_AT);
    GString *sql = g_string_new(NULL);
    g_string_printf(sql, "source.%s = letter.event_id::%s", id, type_name(table, ROLE_EVENT_ID));
    if (created_at)
        g_string_append_printf(sql, " AND source.%s = (letter.headers ->> 'created_at')::%s", created_at,
                               type_name(table, ROLE_CREATED_AT));
    return g_string_free(sql, FALSE);
}
