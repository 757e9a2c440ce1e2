#include "leader/columns.h"

static bool keeps_choice(const Settings *settings, const Table *table, const char *name, const char *role_name,
                         GError **error)
{
    int column = layout_find(table->layout, name);
    for (Role role = 0; column >= 0 && role < ROLE_COUNT; role++) {
        const Field *field = settings->fields->pdata[role];
        if (g_str_equal(field->name, role_name) && field->chosen_count == 0 && !field->may_vanish &&
            mapping_column(table->mapping, role) != column)
            return FAIL(error, ERROR_SCHEMA_CHANGED,
                        "this slot has been shipped with --column %s=%s; pass that, or --column %s= to go without",
                        role_name, name, role_name);
    }
    return true;
}

bool columns_verify(Db *db, const Settings *settings, const Table *table, GError **error)
{
    g_autoptr(PGresult) stored =
        db_query(db, "SELECT unnest(columns) AS name, unnest(chosen_roles) AS role FROM outbox.slots WHERE slot = $1",
                 PARAMS(settings->slot), error);
    if (!stored)
        return false;
    int count = PQntuples(stored);
    g_autofree Column *known = g_new0(Column, (size_t)count);
    for (int i = 0; i < count; i++) {
        known[i].name = db_text(stored, i, db_column(stored, "name"));
        if (!keeps_choice(settings, table, known[i].name, db_text(stored, i, db_column(stored, "role")), error))
            return false;
    }
    return mapping_refuse_renames(settings, table->layout, (Layout){known, (size_t)count}, error);
}

bool columns_remember(Db *db, const Settings *settings, const Table *table, const char *epoch, GError **error)
{
    g_autoptr(GPtrArray) names = g_ptr_array_new();
    g_autoptr(GPtrArray) roles = g_ptr_array_new();
    for (size_t i = 0; i < table->layout.count; i++) {
        g_ptr_array_add(names, (char *)table->layout.columns[i].name);
        g_ptr_array_add(roles, "");
    }
    for (Role role = 0; role < ROLE_COUNT; role++) {
        const Field *field = settings->fields->pdata[role];
        if (field->chosen_count > 0 && table_column(table, role))
            roles->pdata[mapping_column(table->mapping, role)] = field->name;
    }
    g_autofree char *name_array = array_literal(names);
    g_autofree char *role_array = array_literal(roles);
    return db_run(
        db, "UPDATE outbox.slots SET columns = $3, chosen_roles = $4 WHERE slot = $1 AND (SELECT outbox.fence($1, $2))",
        PARAMS(settings->slot, epoch, name_array, role_array), error);
}
