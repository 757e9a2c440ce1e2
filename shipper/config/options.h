// The table of options, and what each does with its value. One row feeds the parser, the environment and the help.
#pragma once

#include "config/settings.h"

// A switch has an offset, and any other option a function.
typedef struct {
    const char *name;
    const char *placeholder;
    const char *help;
    bool (*apply)(Settings *settings, const char *value, GError **error);
    const char *fallback;
    const char *commands; // those that it affects, separated by commas; NULL if that is most of them
    size_t switch_offset;
    char letter;
    bool repeats;
    bool is_secret; // its value may hold a password
} Option;

extern const Option options[];
extern const size_t option_count;

// Settings.fields before any option has been applied.
GPtrArray *default_fields(void);
