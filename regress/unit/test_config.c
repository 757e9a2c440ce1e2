#include <glib/gstdio.h>

#include "config/dsn.h"
#include "config/text.h"
#include "kafka/properties.h"
#include "samples.h"

static char *file_path;

static const char *file_with(const char *contents, gssize length)
{
    g_assert_true(g_file_set_contents(file_path, contents, length, NULL));
    return file_path;
}

static void test_durations(void)
{
    static const struct {
        const char *text;
        Micros length;
    } good[] = {{"1ms", 1000}, {"30s", 30000000}, {"5m", 300000000}, {"12h", 43200000000}, {"36500d", 36500 * DAY}};
    GError *error = NULL;
    Micros length = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(good); i++) {
        g_assert_true(duration_parse(good[i].text, &length, NULL));
        g_assert_cmpint(length, ==, good[i].length);
    }
    for (const char **bad = WORDS("", "7", "d", "0s", "-1s", "1.5h", "7 d", "7D", "36501d", "18446744073709551617s");
         *bad; bad++) {
        g_assert_false(duration_parse(*bad, &length, &error));
        assert_failure(&error, ERROR_SETTINGS, "write it like 30s");
    }
}

static void test_addresses(void)
{
    static const struct {
        const char *text, *host;
        uint16_t port;
    } good[] = {{"127.0.0.1:9745", "127.0.0.1", 9745}, {"[::1]:65535", "::1", 65535}, {":0", "0.0.0.0", 0}};
    GError *error = NULL;
    char *host = NULL;
    uint16_t port = 0;
    for (size_t i = 0; i < G_N_ELEMENTS(good); i++) {
        g_assert_true(address_parse(good[i].text, &host, &port, NULL));
        g_assert_cmpstr(host, ==, good[i].host);
        g_assert_cmpuint(port, ==, good[i].port);
        g_free(host);
    }
    for (const char **bad = WORDS("", "9745", "host:", "host:65536", "host:-1", "host:http", "[::1]"); *bad; bad++) {
        g_assert_false(address_parse(*bad, &host, &port, &error));
        assert_failure(&error, ERROR_SETTINGS, "is not an address");
    }
}

static void test_topic_templates(void)
{
    TopicTemplate *template = topic_template_parse("{aggregate_type}.{event_type}.v1", NULL);
    g_assert_true(template->uses_aggregate_type && template->uses_event_type);
    g_autoptr(GString) topic = g_string_new("stale");
    topic_template_expand(template, text_of("order"), text_of("Placed"), topic);
    g_assert_cmpstr(topic->str, ==, "order.Placed.v1");
    topic_template_expand(template, text_of("{event_type}"), text_of(""), topic);
    g_assert_cmpstr(topic->str, ==, "{event_type}..v1");
    topic_template_expand(template, text_of("order"), text_of(NULL), topic);
    g_assert_cmpstr(topic->str, ==, "order.{event_type}.v1");
    topic_template_free(template);

    GError *error = NULL;
    g_autofree char *too_long = g_strnfill(250, 'a');
    g_assert_true(topic_name_is_valid(too_long + 1));
    for (const char **bad = WORDS("", ".", "..", "a b", "é", "{type}", "{event_type", too_long); *bad; bad++) {
        g_assert_null(topic_template_parse(*bad, &error));
        assert_failure(&error, ERROR_SETTINGS, "is not a topic");
    }
}

static void test_secret_files_lose_only_their_wrapping(void)
{
    for (const char **form = WORDS("p;a#ß w", "p;a#ß w\n", "\xEF\xBB\xBFp;a#ß w\r\n", "\n p;a#ß w \n\n"); *form;
         form++) {
        g_autofree char *value = NULL;
        g_setenv("SECRET_FILE", file_with(*form, -1), TRUE);
        g_assert_true(environment_read("SECRET", &value, NULL));
        g_assert_cmpstr(value, ==, "p;a#ß w");
    }
    GError *error = NULL;
    char *value = NULL;
    file_with(" \n", -1);
    g_assert_false(environment_read("SECRET", &value, &error));
    assert_failure(&error, ERROR_SETTINGS, "is empty");
    g_setenv("SECRET", "too", TRUE);
    g_assert_false(environment_read("SECRET", &value, &error));
    assert_failure(&error, ERROR_SETTINGS, "both SECRET and SECRET_FILE are set");
}

static void test_files_that_are_not_short_text_are_refused(void)
{
    GError *error = NULL;
    g_assert_null(text_file_read(file_with("p\0w\0", 4), &error));
    assert_failure(&error, ERROR_SETTINGS, "save it as UTF-8");
    g_assert_null(text_file_read(file_with("pa\xDF", -1), &error));
    assert_failure(&error, ERROR_SETTINGS, "save it as UTF-8");
    g_autofree char *large = g_strnfill(TEXT_FILE_LIMIT + 1, 'a');
    g_assert_null(text_file_read(file_with(large, -1), &error));
    assert_failure(&error, ERROR_SETTINGS, "is over 64 kB");
    g_assert_null(text_file_read(g_get_tmp_dir(), &error));
    assert_failure(&error, ERROR_SETTINGS, "Is a directory");
}

static rd_kafka_conf_t *load_properties(const char *contents, GError **error)
{
    g_autoptr(Settings) settings = settings_from(WORDS("--brokers", "unused:1", "-F", file_with(contents, -1)));
    return properties_load(settings, error);
}

static void test_properties_files_as_editors_save_them(void)
{
    const char **forms = WORDS("acks=all\nsasl.password=p ;a #ß=\n",
                               "\xEF\xBB\xBF# note\r\nacks = all\r\n\r\n  sasl.password = p ;a #ß= \r\n",
                               "acks=all\rsasl.password=p ;a #ß=\r");
    for (const char **form = forms; *form; form++) {
        g_autoptr(rd_kafka_conf_t) conf = load_properties(*form, NULL);
        g_assert_nonnull(conf);
        char password[32];
        size_t size = sizeof password;
        rd_kafka_conf_get(conf, "sasl.password", password, &size);
        g_assert_cmpstr(password, ==, "p ;a #ß=");
    }
}

static void test_a_bad_property_is_named_with_its_line(void)
{
    GError *error = NULL;
    g_assert_null(load_properties("client.id=a\nacks=1\n", &error));
    assert_failure(&error, ERROR_SETTINGS, "line 2: Kafka property acks is refused");
    g_assert_null(load_properties("client.id=a\n\nsasl.password c2VjcmV0=\n", &error));
    assert_failure(&error, ERROR_SETTINGS, "line 3: write a property as NAME=VALUE");
}

static Settings *parse_with_variable(const char *name, const char *const *flags, GError **error)
{
    g_setenv(name, "x", TRUE);
    Settings *settings = settings_parse((char **)flags, "", error);
    g_unsetenv(name);
    return settings;
}

static void test_a_near_miss_of_a_variable_is_refused_with_the_right_name(void)
{
    static const char *const misses[][2] = {
        {"OUTBOX_RETENSION", "OUTBOX_RETENTION,"},
        {"OUTBOX_RETENSION_FILE", "OUTBOX_RETENTION_FILE,"},
        {"OUTBOX_RETENTION_DAYS", "OUTBOX_RETENTION,"},
        {"outbox_retention", "OUTBOX_RETENTION,"},
        {"OUTBOX_DNS", "OUTBOX_DSN,"},
        {"OUTBOX_DSNFILE", "OUTBOX_DSN_FILE,"},
        {"OUTBOX_DSN_FLIE", "OUTBOX_DSN_FILE,"},
        {"OUTBOX_HEADERS", "OUTBOX_HEADER,"},
        {"OUTBOX_TABLE_NAME", "OUTBOX_TABLE,"},
        {"OUTBOX_ON-POISON", "OUTBOX_ON_POISON,"},
        {"OUTBOX_UPKEEP", "OUTBOX_NO_UPKEEP,"},
        {"OUTBOX_KAKFA_SASL_PASSWORD", "OUTBOX_KAFKA_SASL_PASSWORD,"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(misses); i++) {
        GError *error = NULL;
        g_assert_null(parse_with_variable(misses[i][0], WORDS("outbox-shipper"), &error));
        assert_failure(&error, ERROR_SETTINGS, misses[i][1]);
    }
}

static void test_other_programs_variables_are_left_alone(void)
{
    g_autofree char *very_long = g_strdup_printf("OUTBOX_%0200d", 0);
    g_setenv("OUTBOX_SOURCE_SERVICE_HOST", "x", TRUE);
    for (const char **name = WORDS("OUTBOX_", "OUTBOX_PORT", "OUTBOX_SERVICE_HOST", "OUTBOX_PORT_9745_TCP_ADDR",
                                   "OUTBOX_SHIPPER_SERVICE_PORT", "OUTBOX_SOURCE_PORT", "OUTBOX_SOURCE_PORT_5432_TCP",
                                   "OUTBOX_ENABLED", "OUTBOX_BATCH_SIZE", "OUTBOX_TABLE_NAME", "OUTBOX_JSON_INDENT",
                                   "OUTBOX_KAFKA_CLIENT_ID", "INBOX_TOPIC", very_long);
         *name; name++) {
        GError *error = NULL;
        g_autoptr(Settings) settings = parse_with_variable(*name, WORDS("outbox-shipper", "--table", "t"), &error);
        g_assert_no_error(error);
        g_assert_nonnull(settings);
    }
    g_unsetenv("OUTBOX_SOURCE_SERVICE_HOST");
}

static void test_a_message_keeps_its_words_and_loses_the_values_of_the_dsn(void)
{
    static const char *const cases[][3] = {
        {"host=a,b port=1,12 user=s", "server at \"b\", port 12 failed: role \"s\" has 123",
         "server at \"<host>\", port <port> failed: role \"<user>\" has 123"},
        {"postgres:///a%22b%0Ac", "database \"a\"b\nc\" does not", "database \"<dbname>\" does not"},
        {"me:pw@db", "database \"me:pw@db\"", "database \"<dbname>\""},
        {"host=/run/pg", "socket \"/run/pg/.s.PGSQL.5432\"", "socket \"<host>/.s.PGSQL.5432\""},
        {"password=password", "password authentication failed", "password authentication failed"},
        {"", "port 5432", "port 5432"},
    };
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        g_assert_true(dsn_check(cases[i][0], NULL));
        g_autofree char *concealed = dsn_conceal(cases[i][0], cases[i][1]);
        g_assert_cmpstr(concealed, ==, cases[i][2]);
    }
}

static void test_a_uri_that_libpq_misreads_is_refused(void)
{
    for (const char **bad = WORDS("postgres://app:Secret1/x@db/shop", "postgres://app:Sec@ret@db/shop",
                                  "postgres://app:Secret1", "postgres://app:100%@db", "mysql://app:Secret1@db");
         *bad; bad++) {
        GError *error = NULL;
        g_assert_false(dsn_check(*bad, &error));
        assert_failure(&error, ERROR_SETTINGS, "%2F for /");
    }
    for (const char **good = WORDS("postgres://app:a%2Fb%40c@db:1,other:2/shop", "host=@abstract", "host=/run/a@b",
                                   "host=a,b port=,2", "postgres://db/shop?user=me@example");
         *good; good++)
        g_assert_true(dsn_check(*good, NULL));
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_close(g_file_open_tmp(NULL, &file_path, NULL), NULL);
    g_test_add_func("/config/durations", test_durations);
    g_test_add_func("/config/addresses", test_addresses);
    g_test_add_func("/config/topic-templates", test_topic_templates);
    g_test_add_func("/config/secret-files-lose-only-their-wrapping", test_secret_files_lose_only_their_wrapping);
    g_test_add_func("/config/files-that-are-not-short-text-are-refused",
                    test_files_that_are_not_short_text_are_refused);
    g_test_add_func("/config/properties-files-as-editors-save-them", test_properties_files_as_editors_save_them);
    g_test_add_func("/config/a-bad-property-is-named-with-its-line", test_a_bad_property_is_named_with_its_line);
    g_test_add_func("/config/a-near-miss-of-a-variable-is-refused-with-the-right-name",
                    test_a_near_miss_of_a_variable_is_refused_with_the_right_name);
    g_test_add_func("/config/other-programs-variables-are-left-alone", test_other_programs_variables_are_left_alone);
    g_test_add_func("/config/a-message-keeps-its-words-and-loses-the-values-of-the-dsn",
                    test_a_message_keeps_its_words_and_loses_the_values_of_the_dsn);
    g_test_add_func("/config/a-uri-that-libpq-misreads-is-refused", test_a_uri_that_libpq_misreads_is_refused);
    int status = g_test_run();
    g_unlink(file_path);
    return status;
}
