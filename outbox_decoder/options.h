// The options that a reader passes when it starts decoding.
#ifndef OUTBOX_OPTIONS_H
#define OUTBOX_OPTIONS_H

#include "nodes/pg_list.h"

#define WIRE_VERSION 1

typedef struct Options {
    const char *schema;
    const char *table;
    bool all_columns;
    List *columns; // of char *
    bool prefilter;
    bool cork;
} Options;

// Raises an error for an unknown or malformed option. The result points into the current memory context.
Options options_parse(List *elements);

bool options_request_column(const Options *options, const char *name);

#endif
