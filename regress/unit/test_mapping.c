#include "samples.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Event, event_destroy)

#define LAYOUT(...) ((Layout){(Column[]){__VA_ARGS__}, sizeof((Column[]){__VA_ARGS__}) / sizeof(Column)})
#define BARE_COLUMNS(payload_type)                                                                                     \
    {"id", TYPE_INT8}, {"aggregateid", TYPE_TEXT},                                                                     \
    {                                                                                                                  \
        "payload", payload_type                                                                                        \
    }

static Event *map_row(const char *const *flags, Layout layout, ValueFormat format, const char *const *row)
{
    g_autoptr(Settings) settings = settings_from(flags);
    GError *error = NULL;
    g_autoptr(Mapping) mapping = mapping_new(settings, layout, NULL, format, &error);
    g_assert_no_error(error);
    g_autofree Value *values = g_new(Value, layout.count);
    for (size_t i = 0; i < layout.count; i++)
        values[i] = (Value){.text = text_of(row[i])};
    return event_from_row(&(Row){mapping, values, 1});
}

static Event *map_bare(uint32_t payload_type, ValueFormat format, const char *const *row)
{
    return map_row(WORDS("--topic", "t"), LAYOUT(BARE_COLUMNS(payload_type)), format, row);
}

static void assert_headers(const Event *event, const char *expected)
{
    g_autoptr(GString) all = g_string_new(NULL);
    for (size_t i = 0; i < event->record.header_count; i++) {
        Header header = event->record.headers[i];
        g_string_append_printf(all, "%s=%s;", header.name, header.value.data ? header.value.data : "NULL");
    }
    g_assert_cmpstr(all->str, ==, expected);
}

static void test_the_stock_table(void)
{
    g_autoptr(Event) event = map_row(WORDS("--topic", "{aggregate_type}.v1"), sample_table.layout, 0, sample_row);
    g_assert_null(event->content.defect);
    g_assert_cmpstr(event->record.topic.data, ==, "order.v1");
    g_assert_cmpstr(event->record.key.data, ==, "42");
    g_assert_cmpstr(event->content.payload.data, ==, "{\"total\": 5}");
    assert_headers(event,
                   "event_id=e1;aggregate_type=order;event_type=OrderPlaced;created_at=2027-01-02T03:04:05.678000Z;");
}

static void test_chosen_columns_and_headers(void)
{
    g_autoptr(Event) event =
        map_row(WORDS("--topic", "t", "--column", "payload=body", "--header", "tenant:who", "--header", "note"),
                LAYOUT(BARE_COLUMNS(TYPE_TEXT), {"body", TYPE_TEXT}, {"tenant", TYPE_BYTEA}, {"note", TYPE_TEXT}),
                VALUES_RAW_BYTEA, WORDS("1", "a", "unused", "chosen", "\x01\xFF", NULL));
    g_assert_cmpstr(event->content.payload.data, ==, "chosen");
    assert_headers(event, "event_id=1;who=\\x01ff;note=NULL;");
}

static void test_times(void)
{
    static const char *const cases[][2] = {
        {"2027-01-02 03:04:05+00", "2027-01-02T03:04:05.000000Z"},
        {"2027-01-02 03:04:05.123456", "2027-01-02T03:04:05.123456Z"},
        {"infinity", "infinity"},
        {"0044-03-15 12:00:00+00 BC", "0044-03-15 12:00:00+00 BC"},
        {"12027-01-02 03:04:05+00", "12027-01-02 03:04:05+00"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_autoptr(Event) event =
            map_row(WORDS("--topic", "t"), LAYOUT(BARE_COLUMNS(TYPE_TEXT), {"created_at", TYPE_TIMESTAMPTZ}), 0,
                    WORDS("1", "a", "p", cases[i][0]));
        g_assert_cmpstr(event->record.headers[1].value.data, ==, cases[i][1]);
    }
}

static void test_payloads(void)
{
    g_autoptr(Event) binary = map_bare(TYPE_BYTEA, 0, WORDS("1", "a", "\\x00ff"));
    g_assert_cmpmem(binary->content.payload.data, binary->content.payload.length, "\0\xFF", 2);
    g_autoptr(Event) empty = map_bare(TYPE_BYTEA, 0, WORDS("1", "a", "\\x"));
    g_assert_cmpstr(empty->content.payload.data, ==, "");
    g_autoptr(Event) tombstone = map_bare(TYPE_JSONB, 0, WORDS("1", "a", NULL));
    g_assert_null(tombstone->content.payload.data);
    g_assert_null(tombstone->content.defect);
}

static void test_defects(void)
{
    g_autofree char *large = g_strnfill(EVENT_SIZE_LIMIT, 'x');
    const char *const cases[][4] = {
        {NULL, "a", "p", "NULL_EVENT_ID"},
        {"1", NULL, "p", "NULL_AGGREGATE_ID"},
        {"1", "\xFF", "p", "BAD_ENCODING"},
        {"1", "a", large, "TOO_LARGE"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_autoptr(Event) event = map_bare(TYPE_TEXT, VALUES_UNCHECKED, cases[i]);
        g_assert_cmpstr(event->content.defect->code, ==, cases[i][3]);
        g_assert_cmpuint(event->footprint, <, 1000);
    }
}

static void test_unusable_layouts_name_their_remedy(void)
{
    g_autoptr(Settings) settings = settings_from(WORDS("--topic", "t"));
    g_autoptr(Settings) routed = settings_from(WORDS("--topic", "{event_type}"));
    GError *error = NULL;
    g_assert_null(mapping_new(settings, LAYOUT({"id"}, {"payload", TYPE_TEXT}), NULL, 0, &error));
    assert_failure(&error, ERROR_SCHEMA_CHANGED, "--column aggregate_id=NAME (it has id, payload)");
    g_assert_null(mapping_new(settings, LAYOUT(BARE_COLUMNS(TYPE_INT4)), NULL, 0, &error));
    assert_failure(&error, ERROR_SCHEMA_CHANGED, "--column payload=payload");
    g_assert_null(mapping_new(routed, LAYOUT(BARE_COLUMNS(TYPE_TEXT)), NULL, 0, &error));
    assert_failure(&error, ERROR_SCHEMA_CHANGED, "--column event_type=NAME");
}

static void test_a_header_column_may_be_new_but_not_renamed(void)
{
    g_autoptr(Settings) settings = settings_from(WORDS("--header", "tenant"));
    Layout current = LAYOUT(BARE_COLUMNS(TYPE_TEXT), {"tenant", TYPE_TEXT});
    GError *error = NULL;
    g_autoptr(Mapping) older = mapping_new(settings, LAYOUT(BARE_COLUMNS(TYPE_TEXT)), &current, 0, &error);
    g_assert_no_error(error);
    g_assert_null(mapping_new(settings, LAYOUT(BARE_COLUMNS(TYPE_TEXT), {"owner", TYPE_TEXT}), &current, 0, &error));
    assert_failure(&error, ERROR_SCHEMA_CHANGED, "--header COLUMN:tenant");
}

static void test_json_keys(void)
{
    const char **flags = WORDS("--topic", "t", "--key-format", "json");
    g_autoptr(Event) text = map_row(flags, LAYOUT(BARE_COLUMNS(TYPE_TEXT)), 0, WORDS("1", "a\"\\/\n\x1Fé😀", "p"));
    g_assert_cmpstr(text->record.key.data, ==, "\"a\\\"\\\\/\\n\\u001Fé\\uD83D\\uDE00\"");
    g_autoptr(Event) number =
        map_row(flags, LAYOUT({"id"}, {"aggregate_id", TYPE_INT8}, {"payload", TYPE_TEXT}), 0, WORDS("1", "42", "p"));
    g_assert_cmpstr(number->record.key.data, ==, "42");
}

static void test_aggregates_are_told_apart(void)
{
    g_autofree char *long_id = g_strnfill(500, 'x');
    const char *const pairs[][2] = {{"ab", "c"}, {"a", "bc"}, {"x", long_id + 1}, {"", long_id}, {"x", long_id}};
    g_autoptr(GHashTable) keys = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    for (size_t i = 0; i < G_N_ELEMENTS(pairs); i++) {
        g_autoptr(Event) event =
            event_create(&(EventContent){.aggregate_type = text_of(pairs[i][0]), .aggregate_id = text_of(pairs[i][1])},
                         &(Record){.topic = text_of("t")});
        g_assert_cmpuint(event->content.aggregate_key.length, <=, 96);
        g_assert_true(g_hash_table_add(keys, g_strdup(event->content.aggregate_key.data)));
    }
}

static char *identity_of(const char *topic, const char *const *row)
{
    g_autoptr(Event) event = map_row(WORDS("--topic", topic), LAYOUT(BARE_COLUMNS(TYPE_TEXT)), 0, row);
    return event_identity(event);
}

static void test_identity_follows_the_row_and_not_its_route(void)
{
    g_autofree char *original = identity_of("t", WORDS("1", "a", ""));
    g_autofree char *rerouted = identity_of("u", WORDS("1", "a", ""));
    g_autofree char *other_id = identity_of("t", WORDS("2", "a", ""));
    g_autofree char *tombstone = identity_of("t", WORDS("1", "a", NULL));
    g_assert_cmpstr(original, ==, rerouted);
    g_assert_cmpstr(original, !=, other_id);
    g_assert_cmpstr(original, !=, tombstone);
}

static void assert_identity(const Event *event, const char *identity, const char *aggregate_key)
{
    g_autofree char *actual = event_identity(event);
    g_assert_cmpstr(actual, ==, identity);
    g_assert_cmpstr(event->content.aggregate_key.data, ==, aggregate_key);
}

// Dead letters of release 0.1.0 are stored under these values, so they must never change.
static void test_identities_are_those_of_the_first_release(void)
{
    const char **flags = WORDS("--topic", "t", "--key-format", "json");
    g_autoptr(Event) stock = map_row(flags, sample_table.layout, 0, sample_row);
    assert_identity(stock, "2d948634a0874b35a943db64a6ef43a0309e21d91ea30fd1f492025abcb8dfeb", "order\37742");

    Layout odd = LAYOUT({"id", TYPE_TIMESTAMPTZ}, {"aggregate_id", TYPE_BYTEA}, {"type", TYPE_BOOL},
                        {"payload", TYPE_BYTEA}, {"created_at", TYPE_TIMESTAMP});
    g_autoptr(Event) scanned =
        map_row(flags, odd, VALUES_LOCAL_TIME,
                WORDS("2027-01-02 03:04:05+00", "\\x01ff", "t", "\\x6869", "2027-01-02 12:00:00"));
    g_autoptr(Event) streamed = map_row(flags, odd, VALUES_RAW_BYTEA,
                                        WORDS("2027-01-02 03:04:05+00", "\x01\xFF", "t", "hi", "2027-01-02 12:00:00"));
    const char *identity = "6039ff69b9ef859ce8ceb08e28b65069caf029dfa40075cf625eb6465adeaa63";
    assert_identity(scanned, identity, "\377\\x01ff");
    assert_identity(streamed, identity, "\377\\x01ff");

    g_autofree char *long_id = g_strnfill(96, 'x');
    g_autoptr(Event) hashed = map_bare(TYPE_TEXT, 0, WORDS("1", long_id, NULL));
    assert_identity(hashed, "486e6a687395fe945f7f46c0bc681eecae9f1da62b35bbab5e2588316d312a0c",
                    "0996bbae4078be2eee5f7410447e6b7f96ab8fb001a2076a34ca97e6aa0e1b47");
}

static void test_a_bytea_key_is_its_bytes(void)
{
    Layout layout = LAYOUT({"id"}, {"aggregate_id", TYPE_BYTEA}, {"payload", TYPE_TEXT});
    g_autoptr(Event) raw = map_row(WORDS("--topic", "t"), layout, 0, WORDS("1", "\\x00ff", "p"));
    g_assert_cmpmem(raw->record.key.data, raw->record.key.length, "\0\xFF", 2);
    g_autoptr(Event) json =
        map_row(WORDS("--topic", "t", "--key-format", "json"), layout, 0, WORDS("1", "\\x00ff", "p"));
    g_assert_cmpstr(json->record.key.data, ==, "\"AP8=\"");

    g_autoptr(Settings) settings = settings_from(WORDS("--topic", "t"));
    g_autoptr(Mapping) mapping = mapping_new(settings, layout, NULL, 0, NULL);
    g_autoptr(GString) scratch = g_string_new(NULL);
    g_assert_cmpstr(mapping_key(mapping, text_of("\\x6869"), scratch).data, ==, "hi");
    g_assert_cmpstr(mapping_key(mapping, text_of("\\xyz"), scratch).data, ==, "\\xyz");
    g_assert_null(mapping_key(mapping, (Text){0}, scratch).data);
}

static void test_headers_of_booleans_and_times(void)
{
    const char **flags = WORDS("--topic", "t", "--header", "paid", "--header", "due", "--header", "created_at:ce_time");
    Layout layout =
        LAYOUT(BARE_COLUMNS(TYPE_TEXT), {"paid", TYPE_BOOL}, {"due", TYPE_TIMESTAMPTZ}, {"created_at", TYPE_TIMESTAMP});
    const char **row = WORDS("1", "a", "p", "f", "2027-01-02 03:04:05.6+00", "2027-01-02 12:00:00");
    g_autoptr(Event) utc = map_row(flags, layout, 0, row);
    assert_headers(utc, "event_id=1;created_at=2027-01-02T12:00:00.000000Z;paid=false;"
                        "due=2027-01-02T03:04:05.600000Z;ce_time=2027-01-02T12:00:00.000000Z;");
    g_autoptr(Event) local = map_row(flags, layout, VALUES_LOCAL_TIME, row);
    assert_headers(local, "event_id=1;created_at=2027-01-02T12:00:00.000000;paid=false;"
                          "due=2027-01-02T03:04:05.600000Z;ce_time=2027-01-02T12:00:00.000000;");
}

static void test_a_default_column_does_not_stand_in_for_a_named_one(void)
{
    g_autoptr(Settings) settings = settings_from(WORDS("--column", "payload=redacted"));
    Layout current = LAYOUT(BARE_COLUMNS(TYPE_TEXT), {"redacted", TYPE_TEXT});
    Layout renamed = LAYOUT(BARE_COLUMNS(TYPE_TEXT), {"cleaned", TYPE_TEXT});
    GError *error = NULL;
    g_assert_null(mapping_new(settings, renamed, NULL, 0, &error));
    assert_failure(&error, ERROR_SCHEMA_CHANGED, "no column \"redacted\" for payload");
    g_assert_null(mapping_new(settings, renamed, &current, 0, &error));
    assert_failure(&error, ERROR_SCHEMA_CHANGED, "add --column payload=NAME with its other name");
    g_autoptr(Settings) both = settings_from(WORDS("--column", "payload=redacted", "--column", "payload=cleaned"));
    g_autoptr(Mapping) mapping = mapping_new(both, renamed, &current, 0, &error);
    g_assert_cmpint(mapping_column(mapping, ROLE_PAYLOAD), ==, 3);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/mapping/the-stock-table", test_the_stock_table);
    g_test_add_func("/mapping/chosen-columns-and-headers", test_chosen_columns_and_headers);
    g_test_add_func("/mapping/times", test_times);
    g_test_add_func("/mapping/payloads", test_payloads);
    g_test_add_func("/mapping/defects", test_defects);
    g_test_add_func("/mapping/unusable-layouts-name-their-remedy", test_unusable_layouts_name_their_remedy);
    g_test_add_func("/mapping/a-header-column-may-be-new-but-not-renamed",
                    test_a_header_column_may_be_new_but_not_renamed);
    g_test_add_func("/mapping/json-keys", test_json_keys);
    g_test_add_func("/mapping/aggregates-are-told-apart", test_aggregates_are_told_apart);
    g_test_add_func("/mapping/identity-follows-the-row-and-not-its-route",
                    test_identity_follows_the_row_and_not_its_route);
    g_test_add_func("/mapping/identities-are-those-of-the-first-release",
                    test_identities_are_those_of_the_first_release);
    g_test_add_func("/mapping/a-bytea-key-is-its-bytes", test_a_bytea_key_is_its_bytes);
    g_test_add_func("/mapping/headers-of-booleans-and-times", test_headers_of_booleans_and_times);
    g_test_add_func("/mapping/a-default-column-does-not-stand-in-for-a-named-one",
                    test_a_default_column_does_not_stand_in_for_a_named_one);
    return g_test_run();
}
