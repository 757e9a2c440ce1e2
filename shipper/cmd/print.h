// What commands print on standard output.
#pragma once

#include <glib.h>
#include <jansson.h>

void print_json(const json_t *value, size_t flags);
// Prints one line, with control characters escaped.
void say(const char *format, ...) G_GNUC_PRINTF(1, 2);
