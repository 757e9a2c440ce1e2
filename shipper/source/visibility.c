// Problem: a commit is in WAL, and so in the stream, before a synchronous standby has it. If the primary is lost in
// between, the promoted standby never had the transaction, and its event must not be in Kafka.
//
// Rule: PostgreSQL keeps such a transaction invisible for as long as its commit waits. So a transaction's rows are
// yielded only once a snapshot shows it as ended. One snapshot vouches for every transaction that ended before it, so a
// backlog needs few. Taking one needs no privilege.
//
// Exception: without a synchronous standby nothing waits. The plugin then names no transaction, and this file is not
// asked. pgoutput always names one, so there the server's word that it has no such standby is trusted for a moment.
//
// The same question guards the order with pgoutput. That leaves out the rows of a new child by INHERITS until it is
// published, and later rows must not overtake them. So nothing is taken on trust for a table that has children, nor for
// one that pgoutput has just described anew, as it does when the table gets its first.
#include "source/visibility.h"

#define TRUST_NO_STANDBY (100 * MILLISECOND)
// Transaction ids wrap around, so an old snapshot could mistake a new one.
#define SNAPSHOT_LIFETIME MINUTE

#define SNAPSHOT "pg_current_snapshot() AS snapshot, current_setting('synchronous_standby_names') <> '' AS has_standby"

static const char snapshot_sql[] = "SELECT " SNAPSHOT ", false AS has_new_child, false AS has_children";
// $1 is the table, and $2 the publication.
static const char children_sql[] = WITH_TABLE_TREE
    " SELECT " SNAPSHOT ", EXISTS ("
    "   SELECT member FROM tree WHERE member <> $1::oid AND (SELECT relpersistence <> 't' FROM pg_class WHERE oid = member)"
    "   EXCEPT SELECT prrelid FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid WHERE pubname = $2"
    " ) AS has_new_child, (SELECT count(*) > 1 FROM tree) AS has_children";

struct Visibility {
    Db *db;
    const Table *parent; // NULL unless its children need publishing
    const char *publication;
    bool may_trust_setting;
    bool needs_proof;
    bool asking;
    Micros asked_at;

    // The last answer.
    Micros taken_at;  // when it was asked for
    bool earns_trust; // the server has no synchronous standby, and the table no children
    uint32_t xmax;
    GArray *running; // of uint32_t
};

Visibility *visibility_open(const Settings *settings, const Table *table, const Db *beside, GError **error)
{
    Db *db = db_connect_beside(settings, beside, false, 10 * SECOND, error);
    if (!db)
        return NULL;
    Visibility visibility = {
        .db = db,
        .parent = settings->source == SOURCE_PGOUTPUT && !table->is_partitioned ? table : NULL,
        .publication = settings->slot,
        .may_trust_setting = settings->source == SOURCE_PGOUTPUT,
        .taken_at = -SNAPSHOT_LIFETIME,
        .running = g_array_new(FALSE, FALSE, sizeof(uint32_t)),
    };
    return g_memdup2(&visibility, sizeof visibility);
}

void visibility_close(Visibility *visibility)
{
    db_close(visibility->db);
    g_array_unref(visibility->running);
    g_free(visibility);
}

static bool ask(Visibility *visibility, Micros now, GError **error)
{
    visibility->asking = true;
    visibility->asked_at = now;
    if (visibility->parent)
        return db_send(visibility->db, children_sql,
                       PARAMS(integer_digits(visibility->parent->oid).text, visibility->publication), error);
    return db_send(visibility->db, snapshot_sql, NO_PARAMS, error);
}

// A snapshot prints as xmin:xmax:running,running,...
static bool take_answer(Visibility *visibility, GError **error)
{
    g_autoptr(PGresult) answer = db_finish(visibility->db, error);
    if (!answer)
        return false;
    if (db_bool(answer, 0, db_column(answer, "has_new_child")))
        return table_report_change(visibility->parent, error);
    g_auto(GStrv) ids = g_strsplit_set(db_text(answer, 0, db_column(answer, "snapshot")), ":,", -1);
    visibility->asking = false;
    visibility->taken_at = visibility->asked_at;
    visibility->earns_trust =
        !db_bool(answer, 0, db_column(answer, "has_standby")) && !db_bool(answer, 0, db_column(answer, "has_children"));
    visibility->xmax = (uint32_t)g_ascii_strtoull(ids[1], NULL, 10);
    g_array_set_size(visibility->running, 0);
    for (char **id = ids + 2; *id && **id; id++) {
        uint32_t xid = (uint32_t)g_ascii_strtoull(*id, NULL, 10);
        g_array_append_val(visibility->running, xid);
    }
    return true;
}

static bool snapshot_sees(const Visibility *visibility, uint32_t xid, Micros now)
{
    if (now - visibility->taken_at >= SNAPSHOT_LIFETIME || (int32_t)(xid - visibility->xmax) >= 0)
        return false;
    for (guint i = 0; i < visibility->running->len; i++) {
        if (g_array_index(visibility->running, uint32_t, i) == xid)
            return false;
    }
    return true;
}

void visibility_distrust(Visibility *visibility)
{
    visibility->needs_proof = visibility->parent != NULL;
}

static Step judge(Visibility *visibility, uint32_t xid, Micros now, GError **error)
{
    if (visibility->asking && db_wait(visibility->db, 0) && !take_answer(visibility, error))
        return STEP_FAILED;
    if (snapshot_sees(visibility, xid, now)) {
        visibility->needs_proof = false;
        return STEP_ROW;
    }
    Micros age = now - visibility->taken_at;
    if (!visibility->may_trust_setting || !visibility->earns_trust || visibility->needs_proof ||
        age >= TRUST_NO_STANDBY)
        return STEP_IDLE;
    // Asking early keeps steady traffic from ever waiting.
    bool renews = age >= TRUST_NO_STANDBY / 2 && !visibility->asking;
    return !renews || ask(visibility, now, error) ? STEP_ROW : STEP_FAILED;
}

Step visibility_check(Visibility *visibility, uint32_t xid, Source *source, GError **error)
{
    Micros now = g_get_monotonic_time();
    Step step = judge(visibility, xid, now, error);
    if (step != STEP_IDLE) {
        source->awaits_standby_since = 0;
        return step;
    }
    if (!source->awaits_standby_since)
        source->awaits_standby_since = now;
    // A standby answers within milliseconds. One that has not for a second is in trouble, and may stay so for long.
    Micros pause = now - source->awaits_standby_since < SECOND ? MILLISECOND : 20 * MILLISECOND;
    if (!visibility->asking && now >= visibility->asked_at + pause && !ask(visibility, now, error))
        return STEP_FAILED;
    source->fd = visibility->asking ? PQsocket(visibility->db->conn) : -1;
    source->read_at = visibility->asking ? NEVER : visibility->asked_at + pause;
    return STEP_IDLE;
}
