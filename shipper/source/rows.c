#include "source/rows.h"

#include "record/escape.h"

typedef struct {
    int index;    // in the table's layout
    bool guarded; // its text starts with a tag, as from outbox.printed
    GString *scratch;
} Selected;

static void clear_selected(void *selected)
{
    g_string_free(((Selected *)selected)->scratch, TRUE);
}

// Returns whether the expression is guarded. An uncompressed value under 1200 bytes cannot print as 16 MiB, even as
// jsonb full of 1e100000, so ordinary rows skip the slow guard.
static bool append_expression(GString *sql, const Column *column, bool is_payload, bool always_converts)
{
    g_autofree char *name = quote_identifier(column->name);
    if (column->type == TYPE_BYTEA) {
        g_string_append_printf(sql, "CASE WHEN octet_length(%s) > %zu THEN 'o' ELSE 'v' || %s::text END", name,
                               EVENT_SIZE_LIMIT, name);
    } else if (!always_converts) {
        g_string_append_printf(sql, "outbox.printed(%s)", name);
    } else if (column->type == TYPE_JSONB || column->type == TYPE_JSON || (is_payload && column->type == TYPE_TEXT)) {
        g_string_append_printf(sql,
                               "CASE WHEN pg_column_size(%s) < 1200 AND pg_column_compression(%s) IS NULL"
                               " THEN 'v' || %s::text ELSE outbox.printed(%s) END",
                               name, name, name, name);
    } else {
        if (column->type == TYPE_TEXT || column->type == TYPE_VARCHAR)
            g_string_append_printf(sql, "substr(%s, 1, %zu)", name, EVENT_SIZE_LIMIT + 1);
        else
            g_string_append(sql, name);
        return false;
    }
    return true;
}

RowReader *row_reader_new(const Db *db, const Settings *settings, const Table *table)
{
    static const char *const total_encodings[] = {"UTF8", "SQL_ASCII", "LATIN1", NULL};
    bool always_converts = g_strv_contains(total_encodings, PQparameterStatus(db->conn, "server_encoding"));
    GString *sql = g_string_new(NULL);
    GArray *columns = g_array_new(FALSE, FALSE, sizeof(Selected));
    g_array_set_clear_func(columns, clear_selected);
    for (guint field = 0; field < settings->fields->len; field++) {
        const Column *column = table_column(table, field);
        if (!column || field == ROLE_PUBLISHED_AT)
            continue;
        Selected selected = {
            .index = mapping_column(table->mapping, field),
            .guarded = append_expression(g_string_append(sql, sql->len ? ", " : ""), column, field == ROLE_PAYLOAD,
                                         always_converts),
            .scratch = g_string_new(NULL),
        };
        g_array_append_val(columns, selected);
    }
    RowReader reader = {table, g_string_free(sql, FALSE), (int)columns->len, columns,
                        g_new0(Value, table->layout.count)};
    return g_memdup2(&reader, sizeof reader);
}

void row_reader_free(RowReader *reader)
{
    g_array_unref(reader->columns);
    g_free(reader->select_list);
    g_free(reader->values);
    g_free(reader);
}

bool rows_request(Db *db, const char *sql, Params params, GError **error)
{
    return db_send(db, sql, params, error) && (PQsetSingleRowMode(db->conn) || db_fail(db, NULL, error));
}

Step rows_fetch(Db *db, Micros patience, PGresult **row, GError **error)
{
    for (;;) {
        if (PQisBusy(db->conn) && !db_wait(db, patience))
            return STEP_IDLE;
        g_autoptr(PGresult) result = PQgetResult(db->conn);
        if (!result)
            return STEP_END;
        if (PQresultStatus(result) == PGRES_SINGLE_TUPLE) {
            *row = g_steal_pointer(&result);
            return STEP_ROW;
        }
        if (PQresultStatus(result) != PGRES_TUPLES_OK) {
            db_fail(db, result, error);
            return STEP_FAILED;
        }
    }
}

static Value read_value(const PGresult *row, int column, const Selected *selected)
{
    Text text = {db_text(row, 0, column), (size_t)PQgetlength(row, 0, column)};
    if (!selected->guarded || !text.data)
        return (Value){text, VALUE_INTACT};
    Text rest = {text.data + 1, text.length - 1};
    if (*text.data != 'x')
        return (Value){rest, *text.data == 'v' ? VALUE_INTACT : VALUE_TOO_LARGE};
    append_unhexed(g_string_truncate(selected->scratch, 0), rest);
    return (Value){text_in(selected->scratch), VALUE_BAD_ENCODING};
}

Row row_reader_read(RowReader *reader, const PGresult *row, Micros committed_at, Text cursor)
{
    for (int column = 0; column < reader->column_count; column++) {
        const Selected *selected = &g_array_index(reader->columns, Selected, column);
        reader->values[selected->index] = read_value(row, column, selected);
    }
    return (Row){reader->table->mapping, reader->values, committed_at, cursor};
}
