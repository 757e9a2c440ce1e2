#include "observe/log.h"

#include <jansson.h>
#include <stdio.h>
#include <unistd.h>

#include "clock.h"

#define REPEAT_WINDOW (30 * SECOND)

enum {
    LINES_PER_FORMAT = 30, // in one window
    TRACKED_LIMIT = 1024,
};

typedef struct {
    Micros since;
    guint printed;
    guint suppressed;
} Repeats;

static GMutex lock;
static GHashTable *repeats; // by text, and by format
static bool as_json;

void log_use_json(bool json)
{
    as_json = json;
}

char *printable(const char *text)
{
    g_autofree char *valid = g_utf8_make_valid(text, -1);
    GString *out = g_string_new(NULL);
    for (const char *c = valid; *c; c = g_utf8_next_char(c)) {
        gunichar character = g_utf8_get_char(c);
        if (g_unichar_iscntrl(character))
            g_string_append_printf(out, "\\x%02x", character);
        else
            g_string_append_unichar(out, character);
    }
    return g_string_free(out, FALSE);
}

// Whether another line with this key may be printed now. If so, adds those that were not to `suppressed`.
static bool admit(const char *key, guint limit, guint *suppressed)
{
    Micros now = g_get_monotonic_time();
    Repeats *seen = g_hash_table_lookup(repeats, key);
    if (!seen) {
        seen = g_new0(Repeats, 1);
        g_hash_table_insert(repeats, g_strdup(key), seen);
    }
    if (!seen->printed || now - seen->since >= REPEAT_WINDOW) {
        *suppressed += seen->suppressed;
        *seen = (Repeats){.since = now};
    }
    if (seen->printed >= limit) {
        seen->suppressed++;
        return false;
    }
    seen->printed++;
    return true;
}

static void print_line(LogLevel level, const char *message, guint suppressed)
{
    static const char *const levels[] = {"info", "warning", "error"};
    g_autoptr(GDateTime) now = g_date_time_new_now_utc();
    g_autofree char *time = g_date_time_format(now, "%Y-%m-%dT%H:%M:%S.%fZ");
    g_autofree char *text = printable(message);
    g_autofree char *line = NULL;
    if (as_json) {
        json_t *object = json_pack("{ss ss ss so*}", "time", time, "level", levels[level], "message", text,
                                   "suppressed", suppressed ? json_integer(suppressed) : NULL);
        line = json_dumps(object, JSON_COMPACT);
        json_decref(object);
    } else if (suppressed) {
        line = g_strdup_printf("%s %s: %s (%u like this suppressed)", time, levels[level], text, suppressed);
    } else {
        line = g_strdup_printf("%s %s: %s", time, levels[level], text);
    }
    (void)fprintf(stderr, "%s%s\n", isatty(STDERR_FILENO) ? "\r\033[K" : "", line);
}

void log_line(LogLevel level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *message = g_strdup_vprintf(format, arguments);
    va_end(arguments);

    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);
    if (!repeats)
        repeats = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    if (g_hash_table_size(repeats) > TRACKED_LIMIT)
        g_hash_table_remove_all(repeats);
    // Information marks a change of state, so the same line may be news twice. A flood of anything is cut.
    g_autofree char *format_key = g_strconcat("\n", format, NULL);
    guint suppressed = 0;
    if ((level == LOG_INFO || admit(message, 1, &suppressed)) && admit(format_key, LINES_PER_FORMAT, &suppressed))
        print_line(level, message, suppressed);
}

void log_progress(const char *format, ...)
{
    if (!isatty(STDERR_FILENO))
        return;
    va_list arguments;
    va_start(arguments, format);
    g_autofree char *message = format ? g_strdup_vprintf(format, arguments) : g_strdup("");
    va_end(arguments);
    (void)fprintf(stderr, "\r\033[K%s", message);
}
