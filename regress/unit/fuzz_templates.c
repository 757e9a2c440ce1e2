#include "fuzzer.h"

// The input is a template, an aggregate type and an event type, on a line each.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    g_autofree char *text = g_strndup((const char *)data, size);
    g_auto(GStrv) lines = g_strsplit(text, "\n", 3);
    TopicTemplate *template = lines[0] ? topic_template_parse(lines[0], NULL) : NULL;
    if (!template)
        return 0;
    const char *aggregate_type = lines[1];
    const char *event_type = lines[1] ? lines[2] : NULL;
    g_autoptr(GString) topic = g_string_new(NULL);
    topic_template_expand(template, text_of(aggregate_type), text_of(event_type), topic);
    if (!event_type) {
        g_assert_false(template->uses_event_type && topic_name_is_valid(topic->str));
    } else if (!strpbrk(aggregate_type, "{}")) {
        g_autoptr(GString) expected = g_string_new(lines[0]);
        g_string_replace(expected, "{aggregate_type}", aggregate_type, 0);
        g_string_replace(expected, "{event_type}", event_type, 0);
        g_assert_cmpstr(topic->str, ==, expected->str);
    }
    topic_template_free(template);
    return 0;
}
