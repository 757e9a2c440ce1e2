#include "record/shape.h"

bool shape_key_is_bytea(const Table *table)
{
    return table_column(table, ROLE_AGGREGATE_ID)->type == TYPE_BYTEA;
}

char *shape_key(const Settings *settings, const Table *table)
{
    const Column *column = table_column(table, ROLE_AGGREGATE_ID);
    const char *form = "text";
    if (column->type == TYPE_BYTEA)
        form = settings->json_keys ? "base64 in JSON" : "bytes";
    else if (settings->json_keys && !type_is_integer(column->type))
        form = "a JSON string";
    return g_strdup_printf("column %s as %s", column->name, form);
}

static int compare_strings(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

GPtrArray *shape_headers(const Settings *settings, const Table *table)
{
    GPtrArray *headers = g_ptr_array_new_with_free_func(g_free);
    for (guint field = 0; field < settings->fields->len; field++) {
        const Column *column = table_column(table, field);
        const Field *wanted = settings->fields->pdata[field];
        if (column && field != ROLE_AGGREGATE_ID && field != ROLE_PAYLOAD && field != ROLE_PUBLISHED_AT)
            g_ptr_array_add(headers, g_strdup_printf("%s from column %s", wanted->name, column->name));
    }
    g_ptr_array_sort(headers, compare_strings);
    return headers;
}
