#include "cmd/print.h"

#include <stdio.h>

#include "observe/log.h"

void print_json(const json_t *value, size_t flags)
{
    json_dumpf(value, stdout, flags);
    putchar('\n');
}

void say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *line = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    g_autofree char *safe = printable(line);
    log_progress(NULL);
    puts(safe);
    (void)fflush(stdout);
}
