// A PostgreSQL connection on which no call waits without a deadline.
#pragma once

#include <libpq-fe.h>

#include "config/settings.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(PGresult, PQclear)

#define APPLICATION_NAME "outbox-shipper"

// An error that the server reported. Its code is the SQLSTATE; see db_error_is.
#define DB_ERROR g_quark_from_static_string("postgresql")
#define SQLSTATE_LOCK_TIMEOUT "55P03"

typedef struct {
    PGconn *conn;
    Micros timeout;    // of a statement
    char *search_path; // the role's own, which the session does not use; see db_find_relation
    bool abandoned;    // it missed a deadline, so its state is unknown
} Db;

// A statement's parameters as text; a NULL one is SQL NULL. Without any, the text may hold several statements.
typedef struct {
    int count;
    const char *const *values;
} Params;

#define PARAMS(...) ((Params){sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *), (const char *[]){__VA_ARGS__}})
#define NO_PARAMS ((Params){0})

// Connects to the primary.
Db *db_connect(const Settings *settings, Micros timeout, GError **error);
// Connects to the same server as `other`.
Db *db_connect_beside(const Settings *settings, const Db *other, bool replication, Micros timeout, GError **error);
void db_close(Db *db);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Db, db_close)

bool db_is_broken(const Db *db);
// Whether text arrives unchecked, because the database's encoding is SQL_ASCII.
bool db_passes_any_bytes(const Db *db);
bool db_error_is(const GError *error, const char *sqlstate);

// The caller clears the result.
PGresult *db_query(Db *db, const char *sql, Params params, GError **error);
bool db_run(Db *db, const char *sql, Params params, GError **error);
// Gives the first value as a boolean, which is false if there is no row.
bool db_ask(Db *db, const char *sql, Params params, bool *answer, GError **error);

// The OID of the relation that the role's own search_path finds under this name; 0 if there is none.
bool db_find_relation(Db *db, const char *name, uint32_t *oid, GError **error);

// The halves of db_query, for those who have other work to do meanwhile. db_wait tells whether db_finish would return
// at once, and waits at most `patience` for that.
bool db_send(Db *db, const char *sql, Params params, GError **error);
bool db_wait(Db *db, Micros patience);
PGresult *db_finish(Db *db, GError **error);

// Reads what has arrived without waiting.
bool db_receive(Db *db, GError **error);
// Sets the error from a failed result, or from the connection if there is none, and returns false.
bool db_fail(const Db *db, const PGresult *result, GError **error);

// Values of a result, which owns them. Text is NULL for SQL NULL; the others are then zero.
const char *db_text(const PGresult *result, int row, int column);
int64_t db_integer(const PGresult *result, int row, int column);
bool db_bool(const PGresult *result, int row, int column);
Lsn db_lsn(const PGresult *result, int row, int column);

// The number of a column that the result is known to have.
int db_column(const PGresult *result, const char *name);

static inline const char *db_flag(bool value)
{
    return value ? "t" : "f";
}

// A number as text for a parameter, valid to the end of the full expression that makes it.
typedef struct {
    char text[24];
} Digits;

Digits integer_digits(int64_t value);
Digits lsn_digits(Lsn lsn);

// The caller frees these.
char *quote_identifier(const char *name);
// A one-dimensional array of these strings, as a parameter.
char *array_literal(const GPtrArray *strings);
