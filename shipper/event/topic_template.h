// The --topic option: a name with optional {aggregate_type} and {event_type} placeholders.
#pragma once

#include "error.h"
#include "event/event.h"

typedef struct {
    char *text;
    bool uses_aggregate_type;
    bool uses_event_type;
} TopicTemplate;

TopicTemplate *topic_template_parse(const char *text, GError **error);
void topic_template_free(TopicTemplate *template);

// Replaces the contents of `topic`. A NULL value leaves its placeholder standing, which makes the name invalid.
void topic_template_expand(const TopicTemplate *template, Text aggregate_type, Text event_type, GString *topic);
