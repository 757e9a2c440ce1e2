// The --topic option: a name with optional {aggregate_type} and {event_type} placeholders.
#pragma once

#include "bytes.h"
#include "error.h"

#define TOPIC_NAME_RULE "a topic's name is 1 to 249 letters, digits, dots, dashes and underscores"

bool topic_name_is_valid(const char *name);

typedef struct {
    char *text;
    bool uses_aggregate_type;
    bool uses_event_type;
} TopicTemplate;

TopicTemplate *topic_template_parse(const char *text, GError **error);
void topic_template_free(TopicTemplate *template);

// Replaces the contents of `topic`. A NULL value leaves its placeholder standing, which makes the name invalid.
void topic_template_expand(const TopicTemplate *template, Text aggregate_type, Text event_type, GString *topic);
