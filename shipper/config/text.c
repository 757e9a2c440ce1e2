#include "config/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

bool duration_parse(const char *text, Micros *duration, GError **error)
{
    static const struct {
        const char *suffix;
        Micros length;
    } units[] = {{"ms", MILLISECOND}, {"s", SECOND}, {"m", MINUTE}, {"h", HOUR}, {"d", DAY}};
    const Micros longest = 36500 * DAY;

    char *suffix = NULL;
    guint64 count = g_ascii_isdigit(*text) ? g_ascii_strtoull(text, &suffix, 10) : 0;
    for (size_t i = 0; count > 0 && i < G_N_ELEMENTS(units); i++) {
        if (g_str_equal(suffix, units[i].suffix) && count <= (guint64)(longest / units[i].length)) {
            *duration = (Micros)count * units[i].length;
            return true;
        }
    }
    return FAIL(error, ERROR_SETTINGS, "\"%s\" is not a duration between 1ms and 36500d; write it like 30s, 12h or 7d",
                text);
}

bool size_parse(const char *text, size_t *size, GError **error)
{
    char *suffix = NULL;
    guint64 count = g_ascii_isdigit(*text) ? g_ascii_strtoull(text, &suffix, 10) : 0;
    if (count == 0 || count > 65536 || (!g_str_equal(suffix, "MB") && !g_str_equal(suffix, "GB")))
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is not a size; write it like 64MB or 1GB", text);
    *size = (size_t)count << (*suffix == 'M' ? 20 : 30);
    return true;
}

bool address_parse(const char *text, char **host, uint16_t *port, GError **error)
{
    const char *colon = strrchr(text, ':');
    guint64 number = 0;
    if (!colon || !g_ascii_string_to_unsigned(colon + 1, 10, 0, UINT16_MAX, &number, NULL))
        return FAIL(error, ERROR_SETTINGS, "\"%s\" is not an address; write it like 127.0.0.1:9745", text);
    size_t length = (size_t)(colon - text);
    if (length > 2 && text[0] == '[' && colon[-1] == ']')
        *host = g_strndup(text + 1, length - 2);
    else
        *host = length > 0 ? g_strndup(text, length) : g_strdup("0.0.0.0");
    *port = (uint16_t)number;
    return true;
}

char *text_file_read(const char *path, GError **error)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return FAIL_NULL(error, ERROR_SETTINGS, "cannot read %s: %s", path, g_strerror(errno));
    g_autofree char *contents = g_malloc(TEXT_FILE_LIMIT + 1);
    size_t length = fread(contents, 1, TEXT_FILE_LIMIT + 1, file);
    int failure = ferror(file) ? errno : 0;
    (void)fclose(file);

    if (failure)
        return FAIL_NULL(error, ERROR_SETTINGS, "cannot read %s: %s", path, g_strerror(failure));
    if (length > TEXT_FILE_LIMIT)
        return FAIL_NULL(error, ERROR_SETTINGS, "%s is over 64 kB; is it the right file?", path);
    if (!g_utf8_validate_len(contents, length, NULL))
        return FAIL_NULL(error, ERROR_SETTINGS, "%s is not UTF-8 text; save it as UTF-8", path);
    contents[length] = '\0';
    return g_strchomp(g_strdup(contents + (g_str_has_prefix(contents, "\xEF\xBB\xBF") ? 3 : 0)));
}

char *chomp_line_breaks(char *text)
{
    for (size_t length = strlen(text); length > 1 && strchr("\r\n", text[length - 1]); length--)
        text[length - 1] = '\0';
    return text;
}

// A secret that was put in NAME_FILE in place of NAME must not be repeated as a missing file.
static bool may_be_secret(const char *path)
{
    bool looks_like_path = g_str_has_prefix(path, "/") || g_str_has_prefix(path, "./");
    return !looks_like_path && !g_file_test(path, G_FILE_TEST_EXISTS);
}

bool environment_read(const char *name, char **value, GError **error)
{
    g_autofree char *twin = g_strconcat(name, "_FILE", NULL);
    const char *direct = g_getenv(name);
    const char *path = g_getenv(twin);
    *value = NULL;
    if (!path || !*path) {
        *value = direct && *direct ? chomp_line_breaks(g_strdup(direct)) : NULL;
        return true;
    }
    if (direct && *direct)
        return FAIL(error, ERROR_SETTINGS, "both %s and %s are set; keep one", name, twin);
    if (may_be_secret(path))
        return FAIL(error, ERROR_SETTINGS, "%s names no file; give it a file's path, or put the value itself in %s",
                    twin, name);
    *value = text_file_read(path, error);
    if (!*value) {
        g_prefix_error(error, "%s: ", twin);
        return false;
    }
    // As a failed export leaves it. Taking it for unset could mean another database or slot.
    if (*g_strchug(*value))
        return true;
    g_clear_pointer(value, g_free);
    return FAIL(error, ERROR_SETTINGS, "%s: %s is empty; put the value in it, or unset the variable", twin, path);
}

bool environment_is_service_link(const char *name)
{
    // Service S gives S_SERVICE_HOST, and others that begin with S_SERVICE_PORT or S_PORT.
    for (const char *rest = strchr(name, '_'); rest; rest = strchr(rest + 1, '_')) {
        if (!g_str_has_prefix(rest, "_SERVICE_") && !g_str_has_prefix(rest, "_PORT"))
            continue;
        g_autofree char *host = g_strdup_printf("%.*s_SERVICE_HOST", (int)(rest - name), name);
        if (g_getenv(host))
            return true;
    }
    return false;
}

const char *environment_find_line_break(void)
{
    static const char *const names[] = {"PGPASSWORD", "PGUSER",    "PGDATABASE", "PGHOST",
                                        "PGHOSTADDR", "PGSERVICE", "PGPASSFILE", "PGSSLMODE"};
    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        const char *value = g_getenv(names[i]);
        if (value && (g_str_has_suffix(value, "\n") || g_str_has_suffix(value, "\r")))
            return names[i];
    }
    return NULL;
}
