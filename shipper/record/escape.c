#include "record/escape.h"

void append_unhexed(GString *bytes, Text hex)
{
    for (size_t i = 0; i + 1 < hex.length; i += 2) {
        guint high = (guint)g_ascii_xdigit_value(hex.data[i]);
        g_string_append_c(bytes, (char)(high << 4 | (guint)g_ascii_xdigit_value(hex.data[i + 1])));
    }
}

void append_hex(GString *hex, Text bytes)
{
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < bytes.length; i++) {
        g_string_append_c(hex, digits[(guchar)bytes.data[i] >> 4]);
        g_string_append_c(hex, digits[bytes.data[i] & 0xF]);
    }
}

void append_json_key(GString *key, Text aggregate_id)
{
    static const char escaped[] = "\"\\\b\f\n\r\t";
    static const char letters[] = "\"\\bfnrt";
    g_string_append_c(key, '"');
    for (size_t i = 0; i < aggregate_id.length; i++) {
        char byte = aggregate_id.data[i];
        const char *special = memchr(escaped, byte, sizeof escaped - 1);
        if (special) {
            g_string_append_printf(key, "\\%c", letters[special - escaped]);
        } else if ((guchar)byte < 0x20) {
            g_string_append_printf(key, "\\u%04X", (guint)byte);
        } else if ((guchar)byte >= 0xF0 && i + 3 < aggregate_id.length) {
            // The converter writes characters beyond the basic plane as escaped surrogate pairs.
            gunichar offset = g_utf8_get_char(aggregate_id.data + i) - 0x10000;
            g_string_append_printf(key, "\\u%04X\\u%04X", 0xD800 + (offset >> 10), 0xDC00 + (offset & 0x3FF));
            i += 3;
        } else {
            g_string_append_c(key, byte);
        }
    }
    g_string_append_c(key, '"');
}

Text rfc3339(Text printed, GString *out)
{
    const size_t whole = strlen("2027-01-02 03:04:05");
    if (printed.length < whole || printed.data[10] != ' ' || printed.data[printed.length - 1] == 'C')
        return printed;
    char formatted[] = "0000-00-00T00:00:00.000000Z";
    memcpy(formatted, printed.data, whole); // NOLINT(bugprone-not-null-terminated-result)
    formatted[10] = 'T';
    bool has_fraction = printed.length > whole && printed.data[whole] == '.';
    for (size_t i = whole + 1; has_fraction && i < MIN(printed.length, whole + 7); i++) {
        if (!g_ascii_isdigit(printed.data[i]))
            break;
        formatted[i] = printed.data[i];
    }
    return text_in(g_string_append_len(out, formatted, sizeof formatted - 1));
}
