// Writes each fuzzer's first inputs into a directory of its name, under the one given.
#include "samples.h"

#define MESSAGES(...) ((GBytes *[]){__VA_ARGS__, NULL})

static const Column odd_columns[] = {
    {"id", TYPE_INT8}, {"aggregateid", TYPE_BYTEA},  {"body", TYPE_BYTEA},           {"payload", TYPE_JSON},
    {"type", 70000},   {"aggregatetype", TYPE_TEXT}, {"created_at", TYPE_TIMESTAMP}, {"traceparent", TYPE_TEXT},
};
static const char *const odd_row[] = {"1", "\\x41", "\\x00ff", "{}", "\xFF", "😀\"\n", "2027-01-02 03:04:05", NULL};
static const Layout odd = {odd_columns, G_N_ELEMENTS(odd_columns)};

static const char *corpus;

// Consumes the seed.
static void save(const char *fuzzer, GBytes *seed)
{
    g_autofree char *directory = g_build_filename(corpus, fuzzer, NULL);
    g_autofree char *name = g_compute_checksum_for_bytes(G_CHECKSUM_SHA1, seed);
    g_autofree char *path = g_build_filename(directory, name, NULL);
    g_assert_no_errno(g_mkdir_with_parents(directory, 0755));
    g_assert_true(g_file_set_contents(path, text_of_bytes(seed).data, (gssize)g_bytes_get_size(seed), NULL));
    g_bytes_unref(seed);
}

static void save_texts(const char *fuzzer, const char *const *texts)
{
    for (; *texts; texts++)
        save(fuzzer, g_bytes_new(*texts, strlen(*texts)));
}

// In the form that decode_all reads, behind the byte that chooses the settings.
static GBytes *stream_of(char choices, GBytes **messages)
{
    GString *stream = g_string_append_c(g_string_new(NULL), choices);
    for (; *messages; messages++) {
        Text message = text_of_bytes(*messages);
        g_string_append_c(stream, (char)(message.length >> 8));
        g_string_append_c(stream, (char)message.length);
        g_string_append_len(stream, message.data, (gssize)message.length);
        g_bytes_unref(*messages);
    }
    return g_string_free_to_bytes(stream);
}

static void save_streams(char choices, Layout layout, const char *const *row)
{
    Outbox__Fault fault = OUTBOX__FAULT__INIT;
    fault.value = 2;
    fault.kind = choices & 2 ? OUTBOX__FAULT__KIND__BAD_ENCODING : OUTBOX__FAULT__KIND__TOO_LARGE;
    save("frames", stream_of(choices, MESSAGES(frame_of(layout, row, layout.count, NULL, 0),
                                               frame_of((Layout){0}, row, layout.count, &fault, 99))));
    save("pgoutput", stream_of(choices, MESSAGES(pgoutput_begin(), pgoutput_domain(70000, "text"),
                                                 pgoutput_relation(SAMPLE_OID, layout),
                                                 pgoutput_insert(SAMPLE_OID, row, layout.count), pgoutput_commit(99))));
}

int main(int argc, char **argv)
{
    g_assert_cmpint(argc, ==, 2);
    corpus = argv[1];
    for (char choices = 0; choices < 4; choices++) {
        save_streams(choices, sample_table.layout, sample_row);
        save_streams(choices, odd, odd_row);
    }
    save("replication", server_keepalive(99, true));
    save("replication", server_data("frame"));
    save_texts("templates", WORDS("orders.v1", "{aggregate_type}.{event_type}\norder\nPlaced", "a-{event_type}\nb"));
    save_texts("durations", WORDS("1ms", "30s", "5m", "12h", "36500d", "127.0.0.1:9745", "[::1]:80"));
    return 0;
}
