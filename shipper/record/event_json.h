// An event as JSON, with the names of the columns of outbox_dlq.
#pragma once

#include <jansson.h>

#include "record/event.h"

G_DEFINE_AUTOPTR_CLEANUP_FUNC(json_t, json_decref)

// The caller releases the results. json_taking frees its argument.
json_t *event_to_json(const Event *event);
json_t *headers_to_json(const Record *record);
json_t *json_taking(char *string);
