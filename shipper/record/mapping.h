// Which column plays which role, decided in one way for every command and every source.
#pragma once

#include "config/settings.h"
#include "record/event.h"

// The built-in types that the mapping tells apart. Their OIDs are the same in every PostgreSQL.
enum {
    TYPE_BOOL = 16,
    TYPE_BYTEA = 17,
    TYPE_INT8 = 20,
    TYPE_INT2 = 21,
    TYPE_INT4 = 23,
    TYPE_TEXT = 25,
    TYPE_JSON = 114,
    TYPE_FLOAT8 = 701,
    TYPE_VARCHAR = 1043,
    TYPE_DATE = 1082,
    TYPE_TIMESTAMP = 1114,
    TYPE_TIMESTAMPTZ = 1184,
    TYPE_NUMERIC = 1700,
    TYPE_JSONB = 3802,
};

static inline bool type_is_integer(uint32_t type)
{
    return type == TYPE_INT2 || type == TYPE_INT4 || type == TYPE_INT8;
}

static inline bool type_is_timestamp(uint32_t type)
{
    return type == TYPE_TIMESTAMPTZ || type == TYPE_TIMESTAMP;
}

static inline bool type_is_time(uint32_t type)
{
    return type_is_timestamp(type) || type == TYPE_DATE;
}

typedef struct {
    const char *name;
    uint32_t type;        // of a domain, its base type
    bool unprintable;     // the source cannot yield its values
    bool of_child;        // only a table that inherits from the outbox has it, so no role may use it
    const char *obstacle; // why it is unprintable, and what else to do, if that is known
} Column;

// A table's columns at one point in its history.
typedef struct {
    const Column *columns;
    size_t count;
} Layout;

// The index of the column of that name; -1 if there is none.
int layout_find(Layout layout, const char *name);

typedef enum {
    VALUE_INTACT,
    VALUE_TOO_LARGE,    // no text
    VALUE_BAD_ENCODING, // the text is in the server's encoding
} ValueState;

typedef struct {
    Text text;
    ValueState state;
} Value;

// How a source hands values over. By default they are UTF-8, and bytea is in hex.
typedef enum {
    VALUES_PLAIN = 0,
    VALUES_RAW_BYTEA = 1 << 0,
    VALUES_UNCHECKED = 1 << 1,  // from a SQL_ASCII database, so any bytes at all
    VALUES_LOCAL_TIME = 1 << 2, // the database's time zone is not UTC, so a timestamp without one is not in UTC
} ValueFormat;

typedef struct Mapping Mapping;

// Fails with ERROR_SCHEMA_CHANGED if `layout` lacks what events need. `current` is the table as it is today, or NULL
// if `layout` is that. Neither is kept.
Mapping *mapping_new(const Settings *settings, Layout layout, const Layout *current, ValueFormat format,
                     GError **error);
void mapping_free(Mapping *mapping);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Mapping, mapping_free)

// Fails with ERROR_SCHEMA_CHANGED if a role's column in `known` has gone from `layout` while an unknown one has come.
bool mapping_refuse_renames(const Settings *settings, Layout layout, Layout known, GError **error);

// The index in the layout of the column for a Role or a later field of the settings; -1 if it has none.
int mapping_column(const Mapping *mapping, guint field);

// The record's key for an aggregate id in the form that EventContent has: that id itself, or the contents of `scratch`.
Text mapping_key(const Mapping *mapping, Text aggregate_id, GString *scratch);

// What a source yields. It borrows everything from the source, until the source's next step.
typedef struct {
    Mapping *mapping;
    const Value *values; // one per column of the mapping's layout; only those that a field uses are read
    Micros committed_at; // Unix time
    Text cursor;         // opaque to all but the source
} Row;

// The caller owns the event.
Event *event_from_row(const Row *row);
