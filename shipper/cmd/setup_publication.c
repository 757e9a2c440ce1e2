// The publication of the pgoutput source. It is named like the slot, whose name needs no escaping.
#include "cmd/setup.h"
#include "source/wire.h"

enum {
    PEEK_LIMIT = 100000
};

// A publication of our name that covers some other table belongs to someone else, and is left alone.
static const char foreign_sql[] =
    "SELECT p.puballtables OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid)"
    "    OR EXISTS (SELECT prrelid FROM pg_publication_rel WHERE prpubid = p.oid"
    "               EXCEPT SELECT member FROM outbox.members($2::regclass)"
    "               EXCEPT SELECT member FROM outbox.slots, outbox.members(outbox_table) WHERE slot = $1::text)"
    " FROM pg_publication p WHERE p.pubname = $1::name";

bool setup_publish(const Setup *setup, GError **error)
{
    const char *slot = setup->settings->slot;
    bool is_foreign = false;
    if (!db_ask(setup->db, foreign_sql, PARAMS(slot, setup->table->name), &is_foreign, error))
        return false;
    if (is_foreign)
        return FAIL(error, ERROR_SETTINGS,
                    "publication \"%s\" covers other tables; choose another --slot, or run: DROP PUBLICATION \"%s\"",
                    slot, slot);
    g_autofree char *sql = g_strdup_printf("DROP PUBLICATION IF EXISTS \"%s\"; CREATE PUBLICATION \"%s\" FOR TABLE %s"
                                           " WITH (publish = 'insert', publish_via_partition_root = true)",
                                           slot, slot, setup->table->name);
    if (db_run(setup->db, sql, NO_PARAMS, error))
        return true;
    g_prefix_error(error, "cannot create the publication, which needs the table's owner and CREATE on the database: ");
    return false;
}

// The place of a column in a Relation message, after its type byte and OID; -1 if it has none of that name.
static int find_column(Wire *wire, const char *name)
{
    wire_string(wire);   // schema
    wire_string(wire);   // table
    wire_bytes(wire, 1); // replica identity
    int count = (int)wire_number(wire, 2);
    for (int i = 0; i < count; i++) {
        wire_bytes(wire, 1); // flags
        if (g_str_equal(wire_string(wire), name))
            return i;
        wire_bytes(wire, 8); // type and modifier
    }
    return -1;
}

// That column's text in an Insert message; NULL if it has none. The caller frees it.
static char *read_column(Wire *wire, int column)
{
    wire_bytes(wire, 3); // 'N', and the number of columns
    Text value = {0};
    for (int i = 0; i <= column; i++)
        value = wire_number(wire, 1) == 't' ? wire_bytes(wire, wire_number(wire, 4)) : (Text){0};
    return value.data && !wire->overrun ? g_strndup(value.data, value.length) : NULL;
}

// The ids of the slot's events; NULL if they cannot all be read.
static GPtrArray *peek_event_ids(const Setup *setup)
{
    g_autoptr(PGresult) messages =
        db_query(setup->db,
                 "SELECT data FROM pg_logical_slot_peek_binary_changes($1::text::name, NULL, $2, 'proto_version', '1',"
                 "                                                     'publication_names', quote_ident($1))",
                 PARAMS(setup->settings->slot, integer_digits(PEEK_LIMIT).text), NULL);
    if (!messages || PQntuples(messages) >= PEEK_LIMIT)
        return NULL;
    g_autoptr(GPtrArray) ids = g_ptr_array_new_with_free_func(g_free);
    uint64_t described = 0;
    int column = -1;
    for (int row = 0; row < PQntuples(messages); row++) {
        size_t length = 0;
        unsigned char *bytes = PQunescapeBytea((const unsigned char *)db_text(messages, row, 0), &length);
        Wire wire = {.rest = {(const char *)bytes, length}};
        uint64_t type = wire_number(&wire, 1);
        uint64_t relation = wire_number(&wire, 4);
        // A partition's message follows that of its root, under which its rows come.
        if (type == 'R' && !described)
            described = relation;
        if (type == 'R' && relation == described)
            column = find_column(&wire, table_column(setup->table, ROLE_EVENT_ID)->name);
        char *id = type == 'I' && relation == described ? read_column(&wire, column) : NULL;
        PQfreemem(bytes);
        if (type == 'I' && !id)
            return NULL;
        if (id)
            g_ptr_array_add(ids, id);
    }
    return g_steal_pointer(&ids);
}

bool setup_events_were_copied(const Setup *setup)
{
    g_autoptr(GPtrArray) ids = peek_event_ids(setup);
    if (!ids)
        return false;
    g_autofree char *array = array_literal(ids);
    g_autofree char *id = table_column_sql(setup->table, ROLE_EVENT_ID);
    // The new table's own events are in no slot yet, so it must not have lost any.
    g_autofree char *sql = g_strdup_printf(
        "SELECT NOT EXISTS (SELECT unnest($1::text[]) EXCEPT SELECT concat(%s) FROM %s)"
        "   AND NOT EXISTS (SELECT FROM outbox.members($2) WHERE pg_stat_get_tuples_deleted(member) > 0)",
        id, setup->table->name);
    bool copied = false;
    db_ask(setup->db, sql, PARAMS(array, setup->table->name), &copied, NULL);
    return copied;
}
