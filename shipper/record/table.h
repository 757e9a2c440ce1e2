// The outbox table as the catalog describes it now, with its columns bound to their roles. init, check, run and every
// other command get it here, so they all accept and refuse the same tables.
#pragma once

#include "db/db.h"
#include "record/mapping.h"

// What the catalog says of a column beyond its name and type.
typedef struct {
    bool not_null;               // in the table and all that descend from it
    bool is_rounded;             // a time with less than microseconds
    const char *default_sql;     // NULL if it has none, or if the tables that descend from it have another
    bool counts_inserts;         // its values come from a sequence, one at a time
    bool is_partition_key;       // the first, of the table itself
    const char *index_predicate; // of a partial index that starts with this column; NULL if there is none
} ColumnFacts;

typedef struct {
    const char *name; // schema-qualified and quoted
    uint32_t oid;
    Layout layout;
    bool is_partitioned;
    ColumnFacts *facts;     // one per column of the layout
    Mapping *mapping;       // for rows that a query returns
    ValueFormat format;     // of those rows
    bool has_commit_times;  // track_commit_timestamp is on
    Micros described_at;    // Unix time, by the server's clock
    GPtrArray *of_children; // the names of columns that only tables inheriting from it have
    GHashTable *relations;  // for pgoutput: from the OID of each table in the database to its Kinship
    PGresult *catalog;      // owns the names
} Table;

typedef enum {
    KIN_UNKNOWN, // dropped before the table was described, or created since
    KIN_MEMBER,  // the outbox, or a descendant
    KIN_STRANGER,
} Kinship;

// SQL that names the table $1, an OID, and all its descendants `tree (member)`. Schema outbox need not exist yet.
#define WITH_TABLE_TREE                                                                                                \
    "WITH RECURSIVE tree (member) AS ("                                                                                \
    "  SELECT $1::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = member)"

// Fails with ERROR_SETTINGS if there is no such table, or the configured source could not deliver its rows.
Table *table_describe(Db *db, const Settings *settings, GError **error);
void table_free(Table *table);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Table, table_free)

// The column for a field, and its quoted name, which the caller frees. Both are NULL if there is none.
const Column *table_column(const Table *table, guint field);
char *table_column_sql(const Table *table, guint field);

// `column` is one of the table's layout.
const ColumnFacts *table_facts(const Table *table, const Column *column);
Kinship table_kinship(const Table *table, uint32_t relation);

// Binds the layout of a row that a stream yields, and sets `of_child` in its columns. Fails with ERROR_SCHEMA_CHANGED
// as mapping_new does, or with ERROR_FAILED if the table has changed since it was described.
Mapping *table_bind(const Table *table, const Settings *settings, Column *columns, size_t count, ValueFormat format,
                    Micros committed_at, GError **error);
// Sets that second error, and returns false.
bool table_report_change(const Table *table, GError **error);
