#include "fuzzer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    ServerMessage message;
    bool parsed = server_message_parse((Text){(const char *)data, size}, &message);
    g_assert_true(parsed == ((size >= 18 && data[0] == 'k') || (size >= 25 && data[0] == 'w')));
    if (parsed && !message.is_keepalive)
        g_assert_true(message.payload.data == (const char *)data + 25 && message.payload.length == size - 25);
    return 0;
}
