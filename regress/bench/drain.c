/*
 * Reads a replication slot up to a position and throws the data away. No relay can read that slot faster.
 *
 *     drain CONNINFO START_REPLICATION_COMMAND END_POSITION eager|gulping
 *
 * Prints one JSON object. Confirms nothing, so the slot can be read again.
 */
#include <endian.h>
#include <inttypes.h>
#include <libpq-fe.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

/* With a small receive buffer and a nap whenever it runs dry, the kernel merges the walsender's writes. */
enum {
    GULP_BUFFER_BYTES = 100000,
    GULP_NAP_MS = 10,
    SILENCE_LIMIT_MS = 60000,
    XLOG_DATA_HEADER_BYTES = 25,
};

typedef struct {
    uint64_t bytes;
    uint64_t inserts; /* pgoutput's Insert messages */
} Tally;

static _Noreturn void fail(const char *message)
{
    fprintf(stderr, "drain: %s\n", message);
    exit(1);
}

static double seconds(clockid_t clock)
{
    struct timespec now;

    if (clock_gettime(clock, &now) != 0)
        fail("cannot read a clock");
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void await_input(PGconn *connection, bool gulping)
{
    struct pollfd input = {.fd = PQsocket(connection), .events = POLLIN};

    if (gulping && poll(&input, 1, 0) == 0)
        poll(NULL, 0, GULP_NAP_MS);
    if (poll(&input, 1, SILENCE_LIMIT_MS) == 0)
        fail("the server has gone silent");
    if (!PQconsumeInput(connection))
        fail(PQerrorMessage(connection));
}

/* Returns the message's WAL position, which data and keepalives alike carry after their first byte. */
static uint64_t count_message(Tally *tally, const char *message, int length)
{
    uint64_t position;

    memcpy(&position, message + 1, sizeof position);
    if (message[0] == 'w' && length > XLOG_DATA_HEADER_BYTES) {
        tally->bytes += (uint64_t)length - XLOG_DATA_HEADER_BYTES;
        tally->inserts += message[XLOG_DATA_HEADER_BYTES] == 'I';
    }
    return be64toh(position);
}

static Tally drain(PGconn *connection, uint64_t end, bool gulping)
{
    Tally tally = {0};
    uint64_t position = 0;

    while (position < end) {
        char *message;
        int length = PQgetCopyData(connection, &message, 1);

        if (length < 0)
            fail(PQresultErrorMessage(PQgetResult(connection)));
        if (length == 0) {
            await_input(connection, gulping);
            continue;
        }
        position = count_message(&tally, message, length);
        PQfreemem(message);
    }
    return tally;
}

int main(int argc, char **argv)
{
    if (argc != 5)
        fail("usage: drain CONNINFO START_REPLICATION_COMMAND END_POSITION eager|gulping");

    bool gulping = strcmp(argv[4], "gulping") == 0;
    int buffer_bytes = GULP_BUFFER_BYTES;
    PGconn *connection = PQconnectdb(argv[1]);
    clockid_t walsender;

    if (PQstatus(connection) != CONNECTION_OK)
        fail(PQerrorMessage(connection));
    if (clock_getcpuclockid(PQbackendPID(connection), &walsender) != 0)
        fail("the server is not on this machine");
    if (gulping)
        setsockopt(PQsocket(connection), SOL_SOCKET, SO_RCVBUF, &buffer_bytes, sizeof buffer_bytes);

    double started = seconds(CLOCK_MONOTONIC);
    PGresult *result = PQexec(connection, argv[2]);

    if (PQresultStatus(result) != PGRES_COPY_BOTH)
        fail(PQerrorMessage(connection));
    PQclear(result);

    Tally tally = drain(connection, strtoull(argv[3], NULL, 10), gulping);

    printf("{\"seconds\": %f, \"walsender_seconds\": %f, \"bytes\": %" PRIu64 ", \"inserts\": %" PRIu64 "}\n",
           seconds(CLOCK_MONOTONIC) - started, seconds(walsender), tally.bytes, tally.inserts);
    PQfinish(connection);
    return 0;
}
