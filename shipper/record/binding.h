// The inside of a Mapping, for the three files that share it: mapping.c, row.c and record.c.
#pragma once

#include "record/mapping.h"

typedef struct {
    int column; // in the layout; -1 if the field has none
    uint32_t type;
    bool is_default;  // the user did not name the column
    GString *scratch; // holds the value when it has to be rewritten
    GString *header;  // likewise for its header
} Binding;

struct Mapping {
    const Settings *settings;
    ValueFormat format;
    guint field_count;
    Binding *bindings;
    Text *texts;     // per field, for the row in hand
    Header *headers; // likewise
    GString *topic;
    GString *key;
};

// The record for the row in hand. It borrows from the mapping and the content.
Record record_build(Mapping *mapping, const EventContent *content);
