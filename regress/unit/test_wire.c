#include "samples.h"
#include "source/wire.h"

static void test_keepalive(void)
{
    g_autoptr(GBytes) bytes = server_keepalive(0xFF02030405060708, true);
    ServerMessage message;
    g_assert_true(server_message_parse(text_of_bytes(bytes), &message));
    g_assert_true(message.is_keepalive && message.wants_reply);
    g_assert_cmphex(message.wal_end, ==, 0xFF02030405060708);
}

static void test_data(void)
{
    g_autoptr(GBytes) bytes = server_data("frame");
    ServerMessage message;
    g_assert_true(server_message_parse(text_of_bytes(bytes), &message));
    g_assert_false(message.is_keepalive || message.wants_reply);
    g_assert_cmpmem(message.payload.data, message.payload.length, "frame", 5);
}

static void test_short_and_unknown_messages_are_refused(void)
{
    GBytes *whole[] = {server_keepalive(1, false), server_data("")};
    ServerMessage message;
    for (size_t i = 0; i < G_N_ELEMENTS(whole); i++) {
        for (Text text = text_of_bytes(whole[i]); text.length-- > 0;)
            g_assert_false(server_message_parse(text, &message));
        g_bytes_unref(whole[i]);
    }
    g_assert_false(server_message_parse(text_of("x and long enough for either header"), &message));
}

static void test_reading_past_the_end_yields_zeros(void)
{
    Wire wire = {.rest = {"ab\0cd", 5}};
    g_assert_cmpstr(wire_string(&wire), ==, "ab");
    g_assert_false(wire.overrun);
    g_assert_cmpstr(wire_string(&wire), ==, "");
    g_assert_cmpuint(wire_number(&wire, 1), ==, 0);
    g_assert_true(wire.overrun);
}

static void test_status(void)
{
    static const char expected[] = "r\0\0\0\1\0\0\0\2\0\0\0\1\0\0\0\2\0\0\0\1\0\0\0\2\0\0\0\0\0\0\0\7\1";
    char status[STATUS_MESSAGE_SIZE];
    status_message_build(status, 0x100000002, POSTGRES_EPOCH + 7, true);
    g_assert_cmpmem(status, sizeof status, expected, sizeof expected - 1);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/wire/keepalive", test_keepalive);
    g_test_add_func("/wire/data", test_data);
    g_test_add_func("/wire/short-and-unknown-messages-are-refused", test_short_and_unknown_messages_are_refused);
    g_test_add_func("/wire/reading-past-the-end-yields-zeros", test_reading_past_the_end_yields_zeros);
    g_test_add_func("/wire/status", test_status);
    return g_test_run();
}
