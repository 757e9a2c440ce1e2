// Small values that users write: durations, addresses and short files.
#pragma once

#include "clock.h"
#include "error.h"

bool duration_parse(const char *text, Micros *duration, GError **error);

// A number of megabytes or gigabytes, which are powers of 1024 as in PostgreSQL.
bool size_parse(const char *text, size_t *size, GError **error);

// Splits HOST:PORT, [IPv6]:PORT or :PORT. The caller frees the host.
bool address_parse(const char *text, char **host, uint16_t *port, GError **error);

enum {
    TEXT_FILE_LIMIT = 65536
};

// A UTF-8 file without its byte order mark and trailing white space. The caller frees it.
char *text_file_read(const char *path, GError **error);

// Removes the line breaks that end a text, unless it has nothing else. Returns `text`.
char *chomp_line_breaks(char *text);

// Variable NAME without a final line break, or the trimmed contents of the file that NAME_FILE names; NULL if neither
// is set or NAME is empty. An empty file is an error. The caller frees the value.
bool environment_read(const char *name, char **value, GError **error);

// Whether Kubernetes has set this variable to announce a service, such as one named outbox-kafka.
bool environment_is_service_link(const char *name);

// One of libpq's variables that ends in a line break, which libpq takes for part of the value; NULL if none does.
const char *environment_find_line_break(void);
