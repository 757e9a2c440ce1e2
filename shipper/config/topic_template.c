#include "config/topic_template.h"

#include <string.h>

#define AGGREGATE_TYPE "{aggregate_type}"
#define EVENT_TYPE "{event_type}"

bool topic_name_is_valid(const char *name)
{
    size_t length = 0;
    while (g_ascii_isalnum(name[length]) || name[length] == '.' || name[length] == '_' || name[length] == '-')
        length++;
    return name[length] == '\0' && length >= 1 && length <= 249 && !g_str_equal(name, ".") && !g_str_equal(name, "..");
}

TopicTemplate *topic_template_parse(const char *text, GError **error)
{
    TopicTemplate template = {(char *)text, strstr(text, AGGREGATE_TYPE) != NULL, strstr(text, EVENT_TYPE) != NULL};
    g_autoptr(GString) sample = g_string_new(NULL);
    topic_template_expand(&template, text_of("a"), text_of("e"), sample);
    if (!topic_name_is_valid(sample->str))
        return FAIL_NULL(error, ERROR_SETTINGS,
                         "\"%s\" is not a topic; " TOPIC_NAME_RULE ", and may use " AGGREGATE_TYPE " and " EVENT_TYPE,
                         text);
    template.text = g_strdup(text);
    return g_memdup2(&template, sizeof template);
}

void topic_template_free(TopicTemplate *template)
{
    g_free(template->text);
    g_free(template);
}

static bool substitute(const char **cursor, const char *placeholder, Text value, GString *topic)
{
    if (!value.data || !g_str_has_prefix(*cursor, placeholder))
        return false;
    g_string_append_len(topic, value.data, (gssize)value.length);
    *cursor += strlen(placeholder);
    return true;
}

void topic_template_expand(const TopicTemplate *template, Text aggregate_type, Text event_type, GString *topic)
{
    g_string_truncate(topic, 0);
    const char *cursor = template->text;
    while (*cursor) {
        if (*cursor == '{' && (substitute(&cursor, AGGREGATE_TYPE, aggregate_type, topic) ||
                               substitute(&cursor, EVENT_TYPE, event_type, topic)))
            continue;
        size_t length = 1 + strcspn(cursor + 1, "{");
        g_string_append_len(topic, cursor, (gssize)length);
        cursor += length;
    }
}
