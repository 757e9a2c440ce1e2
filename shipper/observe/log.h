// One line an event on standard error, from any thread. Repeats are counted instead of printed.
#pragma once

#include <glib.h>
#include <stdbool.h>

typedef enum {
    LOG_INFO,
    LOG_WARNING,
    LOG_ERROR,
} LogLevel;

// Call before any other thread starts.
void log_use_json(bool json);

void log_line(LogLevel level, const char *format, ...) G_GNUC_PRINTF(2, 3);

// Rewrites one line of a terminal, and is silent elsewhere. NULL clears the line.
void log_progress(const char *format, ...) G_GNUC_PRINTF(1, 2);

// The text with its control characters escaped, safe for a terminal or a log line. The caller frees it.
char *printable(const char *text);
