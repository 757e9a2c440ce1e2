#include "record/table.h"

#include "record/mark.h"

// A row for each column. The plugin's types are those of outbox_decoder/printer.c: any of fixed length, and those whose
// output function it knows. A partition is published as its root, so whether it generates a column does not matter.
static const char columns_sql[] = WITH_TABLE_TREE
    " SELECT format('%I.%I', n.nspname, c.relname) AS table_name, c.relkind = 'p' AS is_partitioned,"
    "   a.attname AS name, base.oid AS type,"
    "   base.typcategory IN ('A', 'C', 'R') AS is_compound,"
    "   base.typlen > 0 OR base.oid = 'bytea'::regtype OR EXISTS ("
    "     SELECT FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang"
    "     WHERE p.oid = base.typoutput AND l.lanname = 'internal'"
    "       AND p.prosrc IN ('textout', 'varcharout', 'bpcharout', 'json_out', 'jsonb_out', 'numeric_out', 'inet_out',"
    "                        'cidr_out', 'xml_out', 'bit_out', 'varbit_out')) AS plugin_prints,"
    "   family.generated, family.not_null OR base.not_null AS not_null,"
    "   greatest(a.atttypmod, base.typmod) BETWEEN 0 AND 5 AS is_rounded,"
    "   CASE WHEN family.defaults <= 1 THEN coalesce(own.default_sql, base.default_sql) END AS default_sql,"
    "   family.defaults <= 1 AND EXISTS ("
    "     SELECT FROM pg_sequence s WHERE s.seqincrement = 1 AND s.seqcache = 1 AND NOT s.seqcycle"
    "       AND (own.default_sql = 'nextval(''' || replace(s.seqrelid::regclass::text, '''', '''''') || '''::regclass)'"
    "            OR s.seqrelid IN (SELECT objid FROM pg_depend"
    "                              WHERE classid = c.tableoid AND refclassid = c.tableoid AND refobjid = c.oid"
    "                                AND refobjsubid = a.attnum AND deptype = 'i'))) AS counts_inserts,"
    "   EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = c.oid AND partattrs[0] = a.attnum)"
    "     AS is_partition_key,"
    "   (SELECT string_agg(indpred_sql, ' ') FROM pg_index i, pg_get_indexdef(i.indexrelid) definition,"
    "                                             substring(definition FROM ' WHERE (.*)') indpred_sql"
    "    WHERE indrelid = c.oid AND indisvalid AND indpred IS NOT NULL AND indkey[0] = a.attnum AND $2)"
    "     AS index_predicate"
    " FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
    " JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped"
    " LEFT JOIN LATERAL (SELECT pg_get_expr(adbin, 0) AS default_sql FROM pg_attrdef"
    "                    WHERE adrelid = c.oid AND adnum = a.attnum AND a.attgenerated = '' OFFSET 0) own ON true,"
    " LATERAL (WITH RECURSIVE chain AS ("
    "            SELECT t.* FROM pg_type t WHERE t.oid = a.atttypid"
    "            UNION ALL SELECT t.* FROM chain JOIN pg_type t ON t.oid = chain.typbasetype)"
    "          SELECT oid, typcategory, typlen, typoutput, (SELECT bool_or(typnotnull) FROM chain) AS not_null,"
    "                 (SELECT max(typtypmod) FROM chain) AS typmod,"
    "                 (SELECT pg_get_expr(typdefaultbin, 0) FROM chain WHERE oid = a.atttypid) AS default_sql"
    "          FROM chain WHERE typtype <> 'd') base,"
    " LATERAL (SELECT bool_and(m.attnotnull) AS not_null, max(m.attgenerated::text) AS generated,"
    "                 count(DISTINCT CASE WHEN m.attgenerated = '' THEN pg_get_expr(d.adbin, 0) END) AS defaults"
    "          FROM tree JOIN pg_attribute m ON m.attrelid = member AND m.attname = a.attname"
    "          LEFT JOIN pg_attrdef d ON d.adrelid = member AND d.adnum = m.attnum"
    "          WHERE member = c.oid OR c.relkind = 'r') family"
    " WHERE c.oid = $1::oid AND c.relkind IN ('r', 'p') ORDER BY a.attnum";

// The zone is the one that writers get by default. When this session was given its own, by its role or by the client
// ($1), the server's is hidden; log_timezone is then the best evidence, as initdb sets the two alike.
static const char server_sql[] =
    "WITH zones AS ("
    "   SELECT setrole, setdatabase, substr(setting, 10) AS zone FROM pg_db_role_setting, unnest(setconfig) setting"
    "   WHERE setting ILIKE 'timezone=%' AND setrole IN (0, (SELECT oid FROM pg_roles WHERE rolname = session_user))"
    "     AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database())))"
    " SELECT current_setting('track_commit_timestamp')::boolean AS has_commit_times,"
    "   (extract(epoch FROM now()) * 1e6)::bigint AS now,"
    "   coalesce((SELECT zone FROM zones WHERE setrole = 0 ORDER BY setdatabase DESC LIMIT 1),"
    "            CASE WHEN $1 OR EXISTS (SELECT FROM zones) THEN current_setting('log_timezone') END,"
    "            (SELECT reset_val FROM pg_settings WHERE name = 'TimeZone'))"
    "   ~* '^((posix/)?(Etc/)?(UTC|UCT|GMT|Universal|Zulu|Greenwich)|<[-+]00>)?([-+]?0+(:00)?)?$' AS is_utc";

static const char of_children_sql[] = WITH_TABLE_TREE
    " SELECT attname FROM tree JOIN pg_attribute ON attrelid = member AND attnum > 0 AND NOT attisdropped"
    " GROUP BY attname HAVING NOT bool_or(member = $1::oid)";

static const char relations_sql[] =
    WITH_TABLE_TREE " SELECT oid, oid IN (TABLE tree) AS is_member FROM pg_class WHERE relkind IN ('r', 'p')";

// Why the source cannot yield the column, in words that a further remedy follows; NULL if it can.
static const char *find_obstacle(const PGresult *catalog, int row, SourceKind source)
{
    const char *generated = db_text(catalog, row, db_column(catalog, "generated"));
    if (db_bool(catalog, row, db_column(catalog, "is_compound")))
        return "is an array, a composite or a range, which cannot be sent;";
    if (*generated == 'v' && source != SOURCE_POLL)
        return "is a virtual generated column, which is not in the WAL;";
    if (*generated && source == SOURCE_PGOUTPUT)
        return "is a generated column, which pgoutput leaves out; use --source decoder, or";
    if (!db_bool(catalog, row, db_column(catalog, "plugin_prints")) && source == SOURCE_DECODER)
        return "has a type that the plugin does not send; use --source pgoutput, or";
    return NULL;
}

static void read_columns(Table *table, SourceKind source)
{
    const PGresult *catalog = table->catalog;
    int count = PQntuples(catalog);
    Column *columns = g_new(Column, (size_t)count);
    table->facts = g_new(ColumnFacts, (size_t)count);
    for (int i = 0; i < count; i++) {
        const char *obstacle = find_obstacle(catalog, i, source);
        columns[i] = (Column){
            .name = db_text(catalog, i, db_column(catalog, "name")),
            .type = (uint32_t)db_integer(catalog, i, db_column(catalog, "type")),
            .unprintable = obstacle != NULL,
            .obstacle = obstacle,
        };
        table->facts[i] = (ColumnFacts){
            .not_null = db_bool(catalog, i, db_column(catalog, "not_null")),
            .is_rounded = db_bool(catalog, i, db_column(catalog, "is_rounded")),
            .default_sql = db_text(catalog, i, db_column(catalog, "default_sql")),
            .counts_inserts = db_bool(catalog, i, db_column(catalog, "counts_inserts")),
            .is_partition_key = db_bool(catalog, i, db_column(catalog, "is_partition_key")),
            .index_predicate = db_text(catalog, i, db_column(catalog, "index_predicate")),
        };
    }
    table->name = db_text(catalog, 0, db_column(catalog, "table_name"));
    table->is_partitioned = db_bool(catalog, 0, db_column(catalog, "is_partitioned"));
    table->layout = (Layout){columns, (size_t)count};
}

static bool find_table(Table *table, Db *db, const Settings *settings, GError **error)
{
    g_autoptr(GError) cause = NULL;
    if (!db_find_relation(db, settings->table, &table->oid, &cause)) {
        if (cause->domain == DB_ERROR)
            return FAIL(error, ERROR_SETTINGS, "cannot find table %s: %s; check --table", settings->table,
                        cause->message);
        g_propagate_error(error, g_steal_pointer(&cause));
        return false;
    }
    table->catalog = db_query(db, columns_sql,
                              PARAMS(integer_digits(table->oid).text, db_flag(settings->source == SOURCE_POLL)), error);
    if (!table->catalog)
        return false;
    if (PQntuples(table->catalog) == 0 && table->oid)
        return FAIL(error, ERROR_SETTINGS, "%s is not a table with columns of its own; give --table the one behind it",
                    settings->table);
    if (PQntuples(table->catalog) == 0)
        return FAIL(
            error, ERROR_SETTINGS, "table %s does not exist in database %s; %s", settings->table, PQdb(db->conn),
            g_str_equal(settings->table, DEFAULT_TABLE) ? "run outbox-shipper init, or name yours with --table"
                                                        : "check --table, and double-quote a name that has capitals");
    read_columns(table, settings->source);
    return true;
}

static bool read_server(Table *table, Db *db, GError **error)
{
    g_autofree char *options = g_ascii_strdown(PQoptions(db->conn) ? PQoptions(db->conn) : "", -1);
    bool client_has_zone = g_getenv("PGTZ") || strstr(options, "timezone");
    g_autoptr(PGresult) server = db_query(db, server_sql, PARAMS(db_flag(client_has_zone)), error);
    if (!server)
        return false;
    table->has_commit_times = db_bool(server, 0, db_column(server, "has_commit_times"));
    table->described_at = db_integer(server, 0, db_column(server, "now"));
    table->format = (db_passes_any_bytes(db) ? VALUES_UNCHECKED : VALUES_PLAIN) |
                    (db_bool(server, 0, db_column(server, "is_utc")) ? VALUES_PLAIN : VALUES_LOCAL_TIME);
    return true;
}

static bool read_family(Table *table, Db *db, const Settings *settings, GError **error)
{
    Digits oid = integer_digits(table->oid);
    g_autoptr(PGresult) names = db_query(db, of_children_sql, PARAMS(oid.text), error);
    if (!names)
        return false;
    table->of_children = g_ptr_array_new_with_free_func(g_free);
    for (int row = 0; row < PQntuples(names); row++)
        g_ptr_array_add(table->of_children, g_strdup(db_text(names, row, 0)));
    if (settings->source != SOURCE_PGOUTPUT)
        return true;

    g_autoptr(PGresult) relations = db_query(db, relations_sql, PARAMS(oid.text), error);
    if (!relations)
        return false;
    table->relations = g_hash_table_new(NULL, NULL);
    for (int row = 0; row < PQntuples(relations); row++) {
        guint relation = (guint)db_integer(relations, row, db_column(relations, "oid"));
        Kinship kinship = db_bool(relations, row, db_column(relations, "is_member")) ? KIN_MEMBER : KIN_STRANGER;
        g_hash_table_insert(table->relations, GUINT_TO_POINTER(relation), GUINT_TO_POINTER(kinship));
    }
    return true;
}

Table *table_describe(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(Table) table = g_new0(Table, 1);
    // The time comes first, so that whatever committed before it is in the description.
    if (!read_server(table, db, error) || !find_table(table, db, settings, error) ||
        !read_family(table, db, settings, error))
        return NULL;
    g_autoptr(GError) cause = NULL;
    table->mapping = mapping_new(settings, table->layout, NULL, table->format, &cause);
    if (!table->mapping)
        return FAIL_NULL(error, ERROR_SETTINGS, "%s: %s", table->name, cause->message);
    if (settings->source == SOURCE_POLL && !mark_verify(db, table, error))
        return NULL;
    if (settings->source == SOURCE_POLL && settings->prune_published && !mark_age_column(table, error))
        return NULL;
    return g_steal_pointer(&table);
}

void table_free(Table *table)
{
    g_clear_pointer(&table->mapping, mapping_free);
    g_clear_pointer(&table->of_children, g_ptr_array_unref);
    g_clear_pointer(&table->relations, g_hash_table_unref);
    g_free((void *)table->layout.columns);
    g_free(table->facts);
    PQclear(table->catalog);
    g_free(table);
}

const Column *table_column(const Table *table, guint field)
{
    int index = mapping_column(table->mapping, field);
    return index < 0 ? NULL : &table->layout.columns[index];
}

char *table_column_sql(const Table *table, guint field)
{
    const Column *column = table_column(table, field);
    return column ? quote_identifier(column->name) : NULL;
}

const ColumnFacts *table_facts(const Table *table, const Column *column)
{
    ptrdiff_t index = column - table->layout.columns;
    g_assert(index >= 0 && (size_t)index < table->layout.count);
    return &table->facts[index];
}

Kinship table_kinship(const Table *table, uint32_t relation)
{
    if (relation == table->oid)
        return KIN_MEMBER;
    if (!table->relations)
        return KIN_STRANGER;
    return GPOINTER_TO_UINT(g_hash_table_lookup(table->relations, GUINT_TO_POINTER(relation)));
}

bool table_report_change(const Table *table, GError **error)
{
    return FAIL(error, ERROR_FAILED, "the columns or the children of %s have changed; looking at it again",
                table->name);
}

static bool binds_alike(const Table *table, const Settings *settings, const Mapping *mapping, const Column *columns)
{
    for (guint field = 0; field < settings->fields->len; field++) {
        const Column *known = table_column(table, field);
        int index = mapping_column(mapping, field);
        if (g_strcmp0(known ? known->name : NULL, index < 0 ? NULL : columns[index].name) != 0)
            return false;
    }
    return true;
}

// A row that is newer than the description and binds other columns may be from an altered table, or from a new child
// with columns of its own. Only the catalog can tell which. Once it has been read again, that row is no longer newer.
Mapping *table_bind(const Table *table, const Settings *settings, Column *columns, size_t count, ValueFormat format,
                    Micros committed_at, GError **error)
{
    for (size_t i = 0; table->of_children && i < count; i++)
        columns[i].of_child = g_ptr_array_find_with_equal_func(table->of_children, columns[i].name, g_str_equal, NULL);
    g_autoptr(Mapping) mapping = mapping_new(settings, (Layout){columns, count}, &table->layout,
                                             format | (table->format & VALUES_LOCAL_TIME), error);
    if (!mapping)
        return NULL;
    if (table->mapping && committed_at > table->described_at && !binds_alike(table, settings, mapping, columns)) {
        table_report_change(table, error);
        return NULL;
    }
    return g_steal_pointer(&mapping);
}
