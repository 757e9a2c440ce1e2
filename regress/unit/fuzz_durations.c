#include "config/text.h"
#include "fuzzer.h"

// Addresses ride along, as they are the only other value that config/text.c parses.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    g_autofree char *text = g_strndup((const char *)data, size);
    Micros duration = 0;
    if (duration_parse(text, &duration, NULL)) {
        g_assert_true(duration >= MILLISECOND && duration <= 36500 * DAY);
        g_assert_cmpint(duration % g_ascii_strtoll(text, NULL, 10), ==, 0);
    }
    g_autofree char *host = NULL;
    uint16_t port = 0;
    if (address_parse(text, &host, &port, NULL))
        g_assert_cmpstr(host, !=, "");
    return 0;
}
