// Failures travel up as GError and are logged once, at the top. A message names the cause, then the remedy.
#pragma once

#include <glib.h>
#include <stdbool.h>

#define SHIPPER_ERROR g_quark_from_static_string("outbox-shipper")

typedef enum {
    ERROR_FAILED,
    ERROR_SETTINGS,       // wrong usage or settings: exit status 2
    ERROR_SCHEMA_CHANGED, // the stream cannot go past this point with these options
} ErrorCode;

// Sets the error and evaluates to false.
#define FAIL(error, code, ...) (g_set_error((error), SHIPPER_ERROR, (code), __VA_ARGS__), false)
// The same for functions that return a pointer.
#define FAIL_NULL(error, code, ...) (g_set_error((error), SHIPPER_ERROR, (code), __VA_ARGS__), NULL)
