/*
 * An independent consumer that notes when each event first arrives, or when the broker appended it.
 *
 *     witness arrival|append BROKERS PARTITIONS TOPIC...
 *
 * The last twelve hex digits of an event's id are its number. Prints "ready" once it reads every partition, and goes
 * on until it has read as many records as a line on standard input names. Then it writes native 64-bit integers: the
 * bytes in all first copies' values, and for each number from 1 up its time in microseconds since 1970, or 0.
 */
#include <librdkafka/rdkafka.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    UUID_LENGTH = 36,
    NUMBER_DIGITS = 12,
    MAX_EVENTS = 50000000, /* untouched pages cost nothing */
    WAIT_MS = 50,
};

typedef struct {
    bool by_append;
    int64_t *times;
    int64_t highest_number;
    int64_t records;
    int64_t value_bytes;
} Sightings;

static const char *const SETTINGS[][2] = {
    {"socket.nagle.disable", "true"},
    {"fetch.error.backoff.ms", "10"},
    /* A full local queue would pause fetching for a second. */
    {"queued.min.messages", "10000000"},
    {"queued.max.messages.kbytes", "2000000"},
};

static _Noreturn void fail(const char *message)
{
    fprintf(stderr, "witness: %s\n", message);
    exit(1);
}

static rd_kafka_t *connect_to(const char *brokers)
{
    char error[256];
    rd_kafka_conf_t *conf = rd_kafka_conf_new();

    for (size_t i = 0; i < sizeof SETTINGS / sizeof *SETTINGS; i++)
        if (rd_kafka_conf_set(conf, SETTINGS[i][0], SETTINGS[i][1], error, sizeof error) != RD_KAFKA_CONF_OK)
            fail(error);
    if (rd_kafka_conf_set(conf, "bootstrap.servers", brokers, error, sizeof error) != RD_KAFKA_CONF_OK)
        fail(error);

    rd_kafka_t *kafka = rd_kafka_new(RD_KAFKA_CONSUMER, conf, error, sizeof error);

    if (!kafka)
        fail(error);
    return kafka;
}

static void subscribe(rd_kafka_t *kafka, rd_kafka_queue_t *queue, const char *name, long partitions)
{
    rd_kafka_topic_t *topic = rd_kafka_topic_new(kafka, name, NULL);
    const struct rd_kafka_metadata *metadata;

    /* Asking for the topic at once saves the wait for the client's next refresh. */
    if (!topic || rd_kafka_metadata(kafka, 0, topic, &metadata, 30000) != RD_KAFKA_RESP_ERR_NO_ERROR)
        fail("cannot look up the topic");
    rd_kafka_metadata_destroy(metadata);
    for (int32_t partition = 0; partition < partitions; partition++)
        if (rd_kafka_consume_start_queue(topic, partition, 0, queue) != 0)
            fail(rd_kafka_err2str(rd_kafka_last_error()));
}

/* Debezium always calls the header "id". */
static int64_t event_number(const rd_kafka_message_t *record)
{
    rd_kafka_headers_t *headers;
    const void *id;
    size_t length;
    char digits[NUMBER_DIGITS + 1] = "";

    if (rd_kafka_message_headers(record, &headers) ||
        (rd_kafka_header_get_last(headers, "event_id", &id, &length) &&
         rd_kafka_header_get_last(headers, "id", &id, &length)) ||
        length != UUID_LENGTH)
        fail("a record has no event id");
    memcpy(digits, (const char *)id + UUID_LENGTH - NUMBER_DIGITS, NUMBER_DIGITS);
    return strtoll(digits, NULL, 16);
}

static int64_t microseconds_now(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void note(Sightings *seen, const rd_kafka_message_t *record)
{
    if (record->err)
        fail(rd_kafka_message_errstr(record));

    int64_t number = event_number(record);

    if (number < 1 || number > MAX_EVENTS)
        fail("a record is not the benchmark's");
    seen->records++;
    if (seen->times[number - 1] != 0)
        return;
    seen->times[number - 1] = seen->by_append ? rd_kafka_message_timestamp(record, NULL) * 1000 : microseconds_now();
    seen->value_bytes += (int64_t)record->len;
    if (number > seen->highest_number)
        seen->highest_number = number;
}

/* The number of records to read, or INT64_MAX while it is not known. */
static int64_t announced_total(void)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    char line[32];

    if (poll(&input, 1, 0) <= 0)
        return INT64_MAX;
    if (!fgets(line, sizeof line, stdin))
        fail("standard input was closed");
    return strtoll(line, NULL, 10);
}

static void watch(rd_kafka_queue_t *queue, Sightings *seen)
{
    int64_t total = INT64_MAX;

    while (seen->records < total) {
        rd_kafka_message_t *record = rd_kafka_consume_queue(queue, WAIT_MS);

        if (record) {
            note(seen, record);
            rd_kafka_message_destroy(record);
        } else if (total == INT64_MAX) {
            total = announced_total();
        }
    }
}

int main(int argc, char **argv)
{
    if (argc < 5)
        fail("usage: witness arrival|append BROKERS PARTITIONS TOPIC...");

    rd_kafka_t *kafka = connect_to(argv[2]);
    rd_kafka_queue_t *queue = rd_kafka_queue_new(kafka);
    Sightings seen = {.by_append = strcmp(argv[1], "append") == 0, .times = calloc(MAX_EVENTS, sizeof(int64_t))};

    if (!seen.times)
        fail("out of memory");
    for (int i = 4; i < argc; i++)
        subscribe(kafka, queue, argv[i], strtol(argv[3], NULL, 10));
    puts("ready");
    fflush(stdout);

    watch(queue, &seen);
    fwrite(&seen.value_bytes, sizeof(int64_t), 1, stdout);
    fwrite(seen.times, sizeof(int64_t), (size_t)seen.highest_number, stdout);
    free(seen.times);
    return fflush(stdout) != 0;
}
