// Logical replication: reads the server's messages, and reports the stored position back.
#include <poll.h>

#include "source/decoder.h"
#include "source/slot.h"
#include "source/visibility.h"
#include "source/wire.h"

// Well inside wal_sender_timeout. Status goes out even while we do not read, which keeps the connection.
#define STATUS_INTERVAL (2 * SECOND)

// A reader that takes each message at once costs the server a packet and a wake-up for each. So a stream of small
// ones that is behind anyway is read in gulps. Large ones would fill the socket's buffers during a nap, and so
// would any on a Unix socket, whose buffer does not grow.
#define BEHIND (50 * MILLISECOND)
#define NAP (20 * MILLISECOND)
#define SMALL_MESSAGE_BYTES ((size_t)2 << 10)

typedef struct {
    Source base;
    Db *db;
    Decoder *decoder;
    Visibility *visibility;
    uint32_t visible_xid; // the last transaction that was found visible
    char *message;        // libpq's buffer, which the decoder may still refer to
    Lsn confirmed;
    Lsn reported;
    ServerMessage latest;
    bool over_tcp;
    bool gulping; // until the next nap
    bool dry;     // the socket has been read since the last message
    bool starved; // the last fetch found nothing
} Stream;

static bool report_end(Stream *stream, GError **error)
{
    g_autoptr(PGresult) result = PQisBusy(stream->db->conn) ? NULL : PQgetResult(stream->db->conn);
    return db_fail(stream->db, result, error);
}

static bool socket_has_more(const Stream *stream)
{
    return poll(&(struct pollfd){PQsocket(stream->db->conn), POLLIN, 0}, 1, 0) > 0;
}

static Step rest(Stream *stream)
{
    stream->base.fd = stream->gulping ? -1 : PQsocket(stream->db->conn);
    stream->base.read_at = stream->gulping ? g_get_monotonic_time() + NAP : NEVER;
    stream->gulping = false;
    return STEP_IDLE;
}

// The length of the next message, 0 if none has arrived, or negative on failure.
static int fetch_message(Stream *stream, GError **error)
{
    PQfreemem(g_steal_pointer(&stream->message));
    int length = PQgetCopyData(stream->db->conn, &stream->message, 1);
    // The descriptor signals anything more, so a call that has read the socket once need not find it empty too.
    while (length == 0 && (!stream->dry || (stream->gulping && socket_has_more(stream)))) {
        if (!db_receive(stream->db, error))
            return -1;
        stream->dry = true;
        length = PQgetCopyData(stream->db->conn, &stream->message, 1);
    }
    stream->starved = length == 0;
    stream->dry &= !stream->starved;
    if (length < 0)
        report_end(stream, error);
    return length;
}

// Nothing more is read meanwhile, so later commits and positions wait too.
static Step await_visibility(Stream *stream, GError **error)
{
    if (stream->decoder->table_changed) {
        stream->decoder->table_changed = false;
        stream->visible_xid = 0;
        visibility_distrust(stream->visibility);
    }
    uint32_t xid = stream->decoder->xid;
    if (xid == 0 || xid == stream->visible_xid)
        return STEP_ROW;
    Step step = visibility_check(stream->visibility, xid, &stream->base, error);
    if (step == STEP_ROW)
        stream->visible_xid = xid;
    else
        stream->dry = false; // the socket is not watched meanwhile
    return step;
}

static Step next(Source *base, Item *item, GError **error)
{
    Stream *stream = (Stream *)base;
    Decoder *decoder = stream->decoder;
    for (;;) {
        Step step = await_visibility(stream, error);
        if (step != STEP_ROW)
            return step;
        step = decoder->next(decoder, item, error);
        base->in_transaction = decoder->in_transaction;
        if (step == STEP_ROW)
            stream->gulping = stream->over_tcp && stream->latest.payload.length < SMALL_MESSAGE_BYTES &&
                              item->row.committed_at < stream->latest.sent_at - BEHIND;
        if (step != STEP_IDLE)
            return step;
        int length = fetch_message(stream, error);
        if (length <= 0)
            return length == 0 ? rest(stream) : STEP_FAILED;

        ServerMessage message;
        if (!server_message_parse((Text){stream->message, (size_t)length}, &message)) {
            g_set_error(error, SHIPPER_ERROR, ERROR_FAILED, "PostgreSQL sent a malformed replication message");
            return STEP_FAILED;
        }
        if (!message.is_keepalive && !decoder->feed(decoder, message.payload, error))
            return STEP_FAILED;
        stream->latest = message;
        if (message.wants_reply)
            base->attend_at = 0;
        // Every commit before a keepalive's position has been sent, so following it lets a quiet outbox free WAL.
        if (message.is_keepalive && !decoder->in_transaction) {
            item->position = message.wal_end;
            return STEP_POSITION;
        }
    }
}

static void confirm(Source *base, Lsn position)
{
    ((Stream *)base)->confirmed = position;
}

static bool send_status(Stream *stream, bool wants_reply, GError **error)
{
    char status[STATUS_MESSAGE_SIZE];
    status_message_build(status, stream->confirmed, g_get_real_time(), wants_reply);
    stream->reported = stream->confirmed;
    if (PQputCopyData(stream->db->conn, status, sizeof status) < 0 || PQflush(stream->db->conn) < 0)
        return db_fail(stream->db, NULL, error);
    return true;
}

static bool attend(Source *base, Micros now, GError **error)
{
    Stream *stream = (Stream *)base;
    bool due = now >= base->attend_at;
    if (!due && stream->confirmed == stream->reported)
        return true;
    base->attend_at = now + STATUS_INTERVAL;
    // While it works through WAL that has no events, the server tells how far it has come only when asked.
    return send_status(stream, stream->starved && due, error);
}

static bool finish(Source *base, GError **error)
{
    if (!send_status((Stream *)base, false, error))
        return false;
    // Closing with unread input resets the connection, so the server is given a moment to take the last word.
    g_usleep(20 * MILLISECOND);
    return true;
}

static void close_stream(Source *base)
{
    Stream *stream = (Stream *)base;
    stream->decoder->free(stream->decoder);
    g_clear_pointer(&stream->visibility, visibility_close);
    PQfreemem(stream->message);
    db_close(stream->db);
    g_free(stream);
}

static char *start_command(const Settings *settings, const Table *table, StreamStart start)
{
    g_autoptr(GPtrArray) options = slot_options(settings, table, start.no_prefilter);
    GString *command = g_string_new(NULL);
    g_string_printf(command, "START_REPLICATION SLOT \"%s\" LOGICAL %s (", start.slot, lsn_digits(start.position).text);
    for (guint i = 0; i < options->len; i += 2) {
        // In a replication command a backslash is plain, and only the quote is doubled.
        g_autoptr(GString) value = g_string_new(options->pdata[i + 1]);
        g_string_replace(value, "'", "''", 0);
        g_string_append_printf(command, "%s\"%s\" '%s'", i ? ", " : "", (char *)options->pdata[i], value->str);
    }
    return g_string_free(g_string_append_c(command, ')'), FALSE);
}

Source *stream_open(Db *replication, const Settings *settings, const Table *table, StreamStart start, GError **error)
{
    ValueFormat format = db_passes_any_bytes(replication) ? VALUES_UNCHECKED : VALUES_PLAIN;
    Stream *stream = g_new(Stream, 1);
    *stream = (Stream){
        .base = {next, NULL, confirm, attend, finish, close_stream, .fd = PQsocket(replication->conn)},
        .db = replication,
        .over_tcp = *PQhostaddr(replication->conn) != '\0',
        .decoder = settings->source == SOURCE_PGOUTPUT ? pgoutput_decoder_new(settings, table, format)
                                                       : frame_decoder_new(settings, table),
        .visibility = visibility_open(settings, table, replication, error),
    };
    g_autoptr(Source) source = &stream->base;
    if (!stream->visibility)
        return NULL;
    g_autofree char *command = start_command(settings, table, start);
    if (!db_run(replication, command, NO_PARAMS, error)) {
        slot_explain(error);
        return NULL;
    }
    return g_steal_pointer(&source);
}
