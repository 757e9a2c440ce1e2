#include "db/db.h"

#include <poll.h>

#include "config/dsn.h"
#include "config/text.h"
#include "observe/log.h"

// How much longer than the server's own timeout we wait for it to report that timeout.
#define SERVER_GRACE (3 * SECOND)

#define DIRECT_CONNECTION "the shipper needs a direct connection to PostgreSQL; point --dsn past the pooler or proxy"

// Whatever the role's settings are, values are printed alike, rows are not hidden, and commits are durable without
// waiting for a standby.
// Names resolve in pg_catalog alone, so that nobody's function or operator can stand in for a built-in one.
static const char session_settings[] =
    "SET search_path = pg_catalog, pg_temp;"
    "SET DateStyle = ISO; SET TimeZone = 'UTC'; SET IntervalStyle = postgres; SET extra_float_digits = 1;"
    "SET bytea_output = hex; SET lc_monetary = 'C'; SET standard_conforming_strings = on; SET row_security = off;"
    "SET default_transaction_isolation = 'read committed'; SET synchronous_commit = local; SET jit = off;"
    "SET max_parallel_workers_per_gather = 0; SET client_min_messages = error; SET lock_timeout = 0;"
    "SET idle_in_transaction_session_timeout = '10s'; SET idle_session_timeout = 0;"
    "SET client_connection_check_interval = '1s';"
    "SELECT set_config('transaction_timeout', '0', false) WHERE current_setting('transaction_timeout', true) <> '0';";

static int sqlstate_code(const char *sqlstate)
{
    return (int)g_ascii_strtoll(sqlstate, NULL, 36);
}

bool db_error_is(const GError *error, const char *sqlstate)
{
    return g_error_matches(error, DB_ERROR, sqlstate_code(sqlstate));
}

// libpq's messages run over several indented lines.
static char *one_line(const char *message)
{
    g_autoptr(GRegex) breaks = g_regex_new("\\s*\\n\\s*", G_REGEX_RAW, 0, NULL);
    return g_strchomp(g_regex_replace_literal(breaks, message, -1, 0, " ", 0, NULL));
}

bool db_fail(const Db *db, const PGresult *result, GError **error)
{
    // The detail and the context are left out, as they may quote a payload.
    const char *sqlstate = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *hint = PQresultErrorField(result, PG_DIAG_MESSAGE_HINT);
    if (sqlstate) {
        g_set_error(error, DB_ERROR, sqlstate_code(sqlstate), "%s%s%s",
                    PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY), hint ? ". " : "", hint ? hint : "");
        return false;
    }
    g_autofree char *reason = one_line(PQerrorMessage(db->conn));
    return FAIL(error, ERROR_FAILED, "lost the connection to PostgreSQL: %s", *reason ? reason : "it ended the stream");
}

static void log_notice(G_GNUC_UNUSED void *context, const PGresult *notice)
{
    log_line(LOG_INFO, "PostgreSQL: %s", PQresultErrorField(notice, PG_DIAG_MESSAGE_PRIMARY));
}

static bool prepare_session(Db *db, bool replication, GError **error)
{
    g_autoptr(PGresult) path = db_query(db, "SHOW search_path", NO_PARAMS, error);
    if (!path)
        return false;
    db->search_path = g_strdup(db_text(path, 0, 0));
    // Under any other client encoding, one bad byte in a SQL_ASCII database would fail the whole query.
    g_autofree char *sql = g_strdup_printf(
        "%s SET statement_timeout = %" G_GINT64_FORMAT "; SET client_encoding = %s; %s SELECT pg_backend_pid()",
        session_settings, replication ? 0 : db->timeout / MILLISECOND, db_passes_any_bytes(db) ? "SQL_ASCII" : "UTF8",
        replication ? "SET wal_sender_timeout = '10s';" : "");
    g_autoptr(PGresult) result = db_query(db, sql, NO_PARAMS, error);
    if (!result)
        return false;
    // A pooler makes up the process id that it gives its clients.
    if (db_integer(result, 0, 0) != PQbackendPID(db->conn))
        return FAIL(error, ERROR_SETTINGS, DIRECT_CONNECTION);
    if (PQserverVersion(db->conn) < 150000)
        return FAIL(error, ERROR_SETTINGS, "PostgreSQL 15 or later is needed");
    g_autoptr(GError) cause = NULL;
    if (!replication || db_run(db, "IDENTIFY_SYSTEM", NO_PARAMS, &cause))
        return true;
    if (db_error_is(cause, "42601"))
        return FAIL(error, ERROR_SETTINGS, "the replication connection arrived as an ordinary one: " DIRECT_CONNECTION);
    g_propagate_error(error, g_steal_pointer(&cause));
    return false;
}

static void explain_failed_connection(const PGconn *conn, const char *dsn, bool replication, GError **error)
{
    g_autofree char *concealed = dsn_conceal(dsn, PQerrorMessage(conn));
    g_autofree char *line = one_line(concealed);
    g_autoptr(GString) reason = g_string_new(line);
    if (strstr(line, "unsupported startup parameter")) // PgBouncer's words
        g_string_append(reason, "; " DIRECT_CONNECTION);
    const char *variable = environment_find_line_break();
    if (variable)
        g_string_append_printf(reason, "; %s ends in a line break, which counts as part of it: remove that", variable);
    g_set_error(error, SHIPPER_ERROR, ERROR_FAILED, "cannot connect to PostgreSQL%s: %s",
                replication ? " for replication" : "", reason->str);
}

Db *db_connect_beside(const Settings *settings, const Db *other, bool replication, Micros timeout, GError **error)
{
    g_autofree char *dsn = settings_dsn(settings, error);
    if (!dsn)
        return NULL;
    // It was checked at the start, so its file has changed since, and may be mended yet.
    g_autoptr(GError) flaw = NULL;
    if (!dsn_check(dsn, &flaw))
        return FAIL_NULL(error, ERROR_FAILED, "cannot connect to PostgreSQL: OUTBOX_DSN_FILE: %s", flaw->message);
    // The connection string overrides what stands before dbname, and is overridden by what follows.
    const char *const options[][2] = {
        {"connect_timeout", "5"},
        {"keepalives_idle", "5"},
        {"keepalives_interval", "2"},
        {"tcp_user_timeout", "10000"},
        {"dbname", dsn},
        {"target_session_attrs", "primary"},
        {"application_name", APPLICATION_NAME},
        {"replication", replication ? "database" : "false"},
        {"host", other ? PQhost(other->conn) : NULL},
        {"hostaddr", other ? PQhostaddr(other->conn) : NULL},
        {"port", other ? PQport(other->conn) : NULL},
    };
    const char *keywords[G_N_ELEMENTS(options) + 1] = {0};
    const char *values[G_N_ELEMENTS(options) + 1] = {0};
    for (size_t i = 0; i < G_N_ELEMENTS(options); i++) {
        keywords[i] = options[i][0];
        values[i] = options[i][1];
    }

    g_autoptr(Db) db = g_new(Db, 1);
    *db = (Db){.conn = PQconnectdbParams(keywords, values, 1), .timeout = timeout};
    if (PQstatus(db->conn) != CONNECTION_OK || PQsetnonblocking(db->conn, 1) != 0) {
        explain_failed_connection(db->conn, dsn, replication, error);
        return NULL;
    }
    PQsetNoticeReceiver(db->conn, log_notice, NULL);
    return prepare_session(db, replication, error) ? g_steal_pointer(&db) : NULL;
}

Db *db_connect(const Settings *settings, Micros timeout, GError **error)
{
    return db_connect_beside(settings, NULL, false, timeout, error);
}

void db_close(Db *db)
{
    PQfinish(db->conn);
    g_free(db->search_path);
    g_free(db);
}

bool db_is_broken(const Db *db)
{
    return db->abandoned || PQstatus(db->conn) != CONNECTION_OK;
}

bool db_passes_any_bytes(const Db *db)
{
    return g_strcmp0(PQparameterStatus(db->conn, "server_encoding"), "SQL_ASCII") == 0;
}

bool db_receive(Db *db, GError **error)
{
    // TLS can hold decrypted bytes that libpq had no room for, and the socket would not signal those.
    for (int reads = PQsslInUse(db->conn) ? 3 : 1; reads > 0; reads--) {
        if (!PQconsumeInput(db->conn))
            return db_fail(db, NULL, error);
    }
    return true;
}

bool db_send(Db *db, const char *sql, Params params, GError **error)
{
    if (db->abandoned)
        return FAIL(error, ERROR_FAILED, "lost the connection to PostgreSQL");
    int sent = params.count ? PQsendQueryParams(db->conn, sql, params.count, NULL, params.values, NULL, NULL, 0)
                            : PQsendQuery(db->conn, sql);
    return sent || db_fail(db, NULL, error);
}

bool db_wait(Db *db, Micros patience)
{
    Micros deadline = g_get_monotonic_time() + patience;
    for (;;) {
        int unsent = PQflush(db->conn);
        if (unsent < 0 || !PQisBusy(db->conn) || !db_receive(db, NULL) || !PQisBusy(db->conn))
            return true;
        Micros left = deadline - g_get_monotonic_time();
        if (left <= 0)
            return false;
        struct pollfd socket = {PQsocket(db->conn), (short)(POLLIN | (unsent ? POLLOUT : 0)), 0};
        poll(&socket, 1, (int)MIN(left / MILLISECOND + 1, 60000));
    }
}

PGresult *db_finish(Db *db, GError **error)
{
    g_autoptr(PGresult) kept = NULL; // the first failure, or else the last result
    for (;;) {
        if (!db_wait(db, db->timeout + SERVER_GRACE)) {
            db->abandoned = true;
            return FAIL_NULL(error, ERROR_FAILED, "lost the connection to PostgreSQL: it does not answer");
        }
        PGresult *result = PQgetResult(db->conn);
        if (!result)
            break;
        if (kept && PQresultStatus(kept) == PGRES_FATAL_ERROR) {
            PQclear(result);
        } else {
            PQclear(kept);
            kept = result;
        }
        if (PQresultStatus(kept) == PGRES_COPY_BOTH || PQstatus(db->conn) != CONNECTION_OK)
            break;
    }
    if (PQresultStatus(kept) != PGRES_FATAL_ERROR && PQstatus(db->conn) == CONNECTION_OK)
        return g_steal_pointer(&kept);
    db_fail(db, kept, error);
    return NULL;
}

PGresult *db_query(Db *db, const char *sql, Params params, GError **error)
{
    return db_send(db, sql, params, error) ? db_finish(db, error) : NULL;
}

bool db_run(Db *db, const char *sql, Params params, GError **error)
{
    g_autoptr(PGresult) result = db_query(db, sql, params, error);
    return result != NULL;
}

bool db_ask(Db *db, const char *sql, Params params, bool *answer, GError **error)
{
    g_autoptr(PGresult) result = db_query(db, sql, params, error);
    *answer = result && PQntuples(result) > 0 && db_bool(result, 0, 0);
    return result != NULL;
}

bool db_find_relation(Db *db, const char *name, uint32_t *oid, GError **error)
{
    g_autoptr(PGresult) found =
        db_query(db, "SELECT CASE WHEN set_config('search_path', $2, true) IS NOT NULL THEN to_regclass($1)::oid END",
                 PARAMS(name, db->search_path), error);
    *oid = found ? (uint32_t)db_integer(found, 0, 0) : 0;
    return found != NULL;
}

int db_column(const PGresult *result, const char *name)
{
    int column = PQfnumber(result, name);
    g_assert(column >= 0);
    return column;
}

const char *db_text(const PGresult *result, int row, int column)
{
    return PQgetisnull(result, row, column) ? NULL : PQgetvalue(result, row, column);
}

int64_t db_integer(const PGresult *result, int row, int column)
{
    return g_ascii_strtoll(PQgetvalue(result, row, column), NULL, 10);
}

bool db_bool(const PGresult *result, int row, int column)
{
    return *PQgetvalue(result, row, column) == 't';
}

Lsn db_lsn(const PGresult *result, int row, int column)
{
    char *slash = NULL;
    Lsn high = g_ascii_strtoull(PQgetvalue(result, row, column), &slash, 16);
    return *slash == '/' ? high << 32 | g_ascii_strtoull(slash + 1, NULL, 16) : 0;
}

Digits integer_digits(int64_t value)
{
    Digits digits;
    g_snprintf(digits.text, sizeof digits.text, "%" G_GINT64_FORMAT, value);
    return digits;
}

Digits lsn_digits(Lsn lsn)
{
    Digits digits;
    g_snprintf(digits.text, sizeof digits.text, "%X/%X", (guint)(lsn >> 32), (guint)lsn);
    return digits;
}

char *quote_identifier(const char *name)
{
    GString *quoted = g_string_new(name);
    g_string_replace(quoted, "\"", "\"\"", 0);
    return g_string_free(g_string_append_c(g_string_prepend_c(quoted, '"'), '"'), FALSE);
}

char *array_literal(const GPtrArray *strings)
{
    GString *literal = g_string_new("{");
    for (guint i = 0; i < strings->len; i++) {
        g_string_append(literal, i ? ",\"" : "\"");
        for (const char *c = strings->pdata[i]; *c; c++) {
            if (*c == '"' || *c == '\\')
                g_string_append_c(literal, '\\');
            g_string_append_c(literal, *c);
        }
        g_string_append_c(literal, '"');
    }
    return g_string_free(g_string_append_c(literal, '}'), FALSE);
}
