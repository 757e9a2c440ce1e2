// A window of memory that text is printed into. It never grows: running out of room is how a limit is found.
#ifndef OUTBOX_TEXT_H
#define OUTBOX_TEXT_H

typedef struct Text {
    char *at; // where the next byte goes
    char *end;
    bool overflowed; // something did not fit, and the contents mean nothing
} Text;

// Whether `length` more bytes fit. If not, the text has overflowed.
static inline bool text_require(Text *text, size_t length)
{
    if (likely(length <= (size_t)(text->end - text->at)))
        return true;
    text->overflowed = true;
    return false;
}

static inline void text_put(Text *text, const char *bytes, size_t length)
{
    if (text_require(text, length)) {
        memcpy(text->at, bytes, length);
        text->at += length;
    }
}

static inline void text_put_string(Text *text, const char *string)
{
    text_put(text, string, strlen(string));
}

#endif
