#include <glib/gstdio.h>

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
    int status = g_test_run();
    g_unlink(file_path);
    return status;
}
