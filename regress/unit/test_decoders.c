#include "samples.h"

static Settings *settings;

// Consumes the message, and asserts what it yields: "ID:PAYLOAD" for an event, "@LSN" for a position, "!" for a
// failure.
static void expect(Decoder *decoder, GBytes *message, const char *expected)
{
    g_autoptr(GString) yielded = g_string_new(NULL);
    g_autoptr(GError) error = NULL;
    Step step = decoder->feed(decoder, text_of_bytes(message), &error) ? STEP_ROW : STEP_FAILED;
    while (step == STEP_ROW || step == STEP_POSITION) {
        Item item = {0};
        step = decoder->next(decoder, &item, &error);
        if (step == STEP_POSITION)
            g_string_append_printf(yielded, "@%" G_GUINT64_FORMAT, item.position);
        if (step != STEP_ROW)
            continue;
        Event *event = event_from_row(&item.row);
        const EventContent *content = &event->content;
        const char *payload = content->payload.data ? content->payload.data : "NULL";
        g_assert_cmpint(content->committed_at, ==, SAMPLE_COMMIT_TIME);
        g_string_append_printf(yielded, "%s:%.20s", content->event_id.data,
                               content->defect ? content->defect->code : payload);
        event_destroy(event);
    }
    if (step == STEP_FAILED)
        g_string_append(yielded, error->code == ERROR_SCHEMA_CHANGED ? "!schema" : "!");
    g_assert_cmpstr(yielded->str, ==, expected);
    g_bytes_unref(message);
}

static const Column bare_columns[] = {{"id", TYPE_INT8}, {"aggregate_id", TYPE_TEXT}, {"payload", TYPE_TEXT}};
static const Layout bare = {bare_columns, 3};
static const Layout unchanged = {0};

static void test_frames_of_one_transaction(void)
{
    Decoder *decoder = frame_decoder_new(settings, &sample_table);
    g_autofree char *beyond_the_arena = g_strnfill(1 << 20, 'x');
    expect(decoder, frame_of(bare, WORDS("1", "a", ""), 3, NULL, 0), "1:");
    g_assert_true(decoder->in_transaction);
    expect(decoder, frame_of(unchanged, WORDS("2", "a", NULL), 3, NULL, 0), "2:NULL");
    expect(decoder, frame_of(unchanged, WORDS("3", "a", beyond_the_arena), 3, NULL, 0), "3:xxxxxxxxxxxxxxxxxxxx");
    expect(decoder, frame_of(sample_table.layout, sample_row, SAMPLE_COLUMNS, NULL, 99), "e1:{\"total\": 5}@99");
    g_assert_false(decoder->in_transaction);
    decoder->free(decoder);
}

static void test_frames_skip_columns_that_are_not_sent(void)
{
    static const Column columns[] = {{"tags", 1009, true}, {"id"}, {"aggregate_id"}, {"payload", TYPE_TEXT}};
    const Table table = {.layout = {columns, 4}};
    Decoder *decoder = frame_decoder_new(settings, &table);
    expect(decoder, frame_of(table.layout, WORDS("1", "a", "p"), 3, NULL, 5), "1:p@5");
    decoder->free(decoder);
}

static void test_faults_in_frames_become_defects(void)
{
    Decoder *decoder = frame_decoder_new(settings, &sample_table);
    Outbox__Fault fault = OUTBOX__FAULT__INIT;
    fault.value = 2;
    fault.kind = OUTBOX__FAULT__KIND__TOO_LARGE;
    expect(decoder, frame_of(bare, WORDS("1", "a", ""), 3, &fault, 0), "1:TOO_LARGE");
    fault.kind = OUTBOX__FAULT__KIND__BAD_ENCODING;
    expect(decoder, frame_of(bare, WORDS("2", "a", "\xFF"), 3, &fault, 0), "2:BAD_ENCODING");
    fault.value = 3;
    expect(decoder, frame_of(bare, WORDS("3", "a", ""), 3, &fault, 0), "!");
    decoder->free(decoder);
}

static void test_unsound_frames_yield_no_position(void)
{
    Decoder *decoder = frame_decoder_new(settings, &sample_table);
    Outbox__Frame newer = OUTBOX__FRAME__INIT;
    newer.version = 2;
    newer.end_lsn = 5;
    expect(decoder, frame_packed(&newer), "!");
    expect(decoder, g_bytes_new_static("\xFF", 1), "!");
    expect(decoder, frame_of(unchanged, WORDS("1", "a", "p"), 3, NULL, 5), "!");
    expect(decoder, frame_of(bare, WORDS("1", "a"), 2, NULL, 5), "!");
    expect(decoder, frame_of((Layout){bare_columns, 2}, WORDS("1", "a"), 2, NULL, 5), "!schema");
    decoder->free(decoder);
}

static void test_pgoutput_transaction(void)
{
    Decoder *decoder = pgoutput_decoder_new(settings, &sample_table, VALUES_PLAIN);
    expect(decoder, pgoutput_begin(), "");
    expect(decoder, pgoutput_relation(SAMPLE_OID, bare), "");
    expect(decoder, pgoutput_relation(SAMPLE_OID + 1, (Layout){bare_columns, 1}), "");
    expect(decoder, pgoutput_insert(SAMPLE_OID + 1, WORDS("other"), 1), "");
    expect(decoder, pgoutput_insert(SAMPLE_OID, WORDS("1", "a", ""), 3), "1:");
    expect(decoder, pgoutput_insert(SAMPLE_OID, WORDS("2", "a", NULL), 3), "2:NULL");
    g_assert_true(decoder->in_transaction);
    expect(decoder, pgoutput_commit(99), "@99");
    g_assert_false(decoder->in_transaction);
    decoder->free(decoder);
}

static void test_pgoutput_tells_children_from_strangers(void)
{
    enum {
        CHILD = SAMPLE_OID + 1,
        STRANGER,
        DROPPED,
    };
    static const Column child[] = {{"payload", TYPE_TEXT}, {"event_id"}, {"id"}, {"aggregate_id"}};
    g_autoptr(GHashTable) relations = g_hash_table_new(NULL, NULL);
    g_hash_table_insert(relations, GUINT_TO_POINTER(CHILD), GUINT_TO_POINTER(KIN_MEMBER));
    g_hash_table_insert(relations, GUINT_TO_POINTER(STRANGER), GUINT_TO_POINTER(KIN_STRANGER));
    g_autoptr(GPtrArray) of_children = g_ptr_array_new();
    g_ptr_array_add(of_children, "event_id");
    Table table = {
        "t", SAMPLE_OID, bare, .described_at = SAMPLE_COMMIT_TIME, .of_children = of_children, .relations = relations};
    Decoder *decoder = pgoutput_decoder_new(settings, &table, VALUES_PLAIN);
    expect(decoder, pgoutput_begin(), "");
    expect(decoder, pgoutput_relation(CHILD, (Layout){child, 4}), "");
    expect(decoder, pgoutput_relation(STRANGER, bare), "");
    expect(decoder, pgoutput_relation(DROPPED, bare), "");
    expect(decoder, pgoutput_insert(CHILD, WORDS("p", "its own", "1", "a"), 4), "1:p");
    expect(decoder, pgoutput_insert(STRANGER, WORDS("2", "a", "p"), 3), "");
    expect(decoder, pgoutput_insert(DROPPED, WORDS("3", "a", "p"), 3), "3:p");
    table.described_at--; // so the unknown table may be a new one
    expect(decoder, pgoutput_insert(DROPPED, WORDS("4", "a", "p"), 3), "!");
    decoder->free(decoder);
}

static void test_pgoutput_sees_through_domains(void)
{
    static const Column columns[] = {{"id"}, {"aggregate_id"}, {"payload", 70000}};
    Decoder *decoder = pgoutput_decoder_new(settings, &sample_table, VALUES_PLAIN);
    expect(decoder, pgoutput_begin(), "");
    expect(decoder, pgoutput_relation(SAMPLE_OID, (Layout){columns, 3}), "!schema");
    expect(decoder, pgoutput_domain(70000, "bytea"), "");
    expect(decoder, pgoutput_relation(SAMPLE_OID, (Layout){columns, 3}), "");
    expect(decoder, pgoutput_insert(SAMPLE_OID, WORDS("1", "a", "\\x6869"), 3), "1:hi");
    decoder->free(decoder);
}

static void test_unsound_pgoutput_yields_nothing(void)
{
    Decoder *decoder = pgoutput_decoder_new(settings, &sample_table, VALUES_PLAIN);
    expect(decoder, pgoutput_insert(SAMPLE_OID, WORDS("1", "a", "p"), 3), "!");
    expect(decoder, pgoutput_relation(SAMPLE_OID, bare), "");
    expect(decoder, pgoutput_insert(SAMPLE_OID, WORDS("1", "a"), 2), "!");
    GBytes *whole[] = {pgoutput_relation(SAMPLE_OID, bare), pgoutput_insert(SAMPLE_OID, WORDS("1", "a", "p"), 3)};
    for (size_t i = 0; i < G_N_ELEMENTS(whole); i++) {
        for (size_t length = 0; length < g_bytes_get_size(whole[i]); length++)
            expect(decoder, g_bytes_new_from_bytes(whole[i], 0, length), "!");
        g_bytes_unref(whole[i]);
    }
    decoder->free(decoder);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    settings = settings_from(WORDS("--topic", "t"));
    g_test_add_func("/decoders/frames-of-one-transaction", test_frames_of_one_transaction);
    g_test_add_func("/decoders/frames-skip-columns-that-are-not-sent", test_frames_skip_columns_that_are_not_sent);
    g_test_add_func("/decoders/faults-in-frames-become-defects", test_faults_in_frames_become_defects);
    g_test_add_func("/decoders/unsound-frames-yield-no-position", test_unsound_frames_yield_no_position);
    g_test_add_func("/decoders/pgoutput-transaction", test_pgoutput_transaction);
    g_test_add_func("/decoders/pgoutput-sees-through-domains", test_pgoutput_sees_through_domains);
    g_test_add_func("/decoders/unsound-pgoutput-yields-nothing", test_unsound_pgoutput_yields_nothing);
    g_test_add_func("/decoders/pgoutput-tells-children-from-strangers", test_pgoutput_tells_children_from_strangers);
    return g_test_run();
}
