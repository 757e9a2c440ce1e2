// Borrowed bytes.
#pragma once

#include <glib.h>
#include <string.h>

// Bytes that belong to someone else. NULL data is SQL NULL.
typedef struct {
    const char *data;
    size_t length;
} Text;

static inline Text text_of(const char *string)
{
    return (Text){string, string ? strlen(string) : 0};
}

static inline Text text_in(const GString *string)
{
    return (Text){string->str, string->len};
}
