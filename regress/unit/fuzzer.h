// What libFuzzer calls, and the loop that the fuzzers of both decoders share.
#pragma once

#include "record/event_json.h"
#include "samples.h"
#include "source/wire.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Between them they take every branch of the mapping.
static inline const Settings *fuzzed_settings(bool elaborate)
{
    static Settings *settings[2];
    if (!settings[0]) {
        settings[0] = settings_from(WORDS("--topic", "t"));
        settings[1] = settings_from(WORDS("--topic", "{aggregate_type}.{event_type}", "--key-format", "json",
                                          "--header", "traceparent:trace", "--column", "payload=body"));
    }
    return settings[elaborate];
}

// Reads all of the event, as storing its dead letter would.
static inline void consume_event(Event *event)
{
    const EventContent *content = &event->content;
    g_assert_true(content->defect || (content->event_id.data && event->record.key.data));
    g_assert_true(content->defect || topic_name_is_valid(event->record.topic.data));
    json_decref(event_to_json(event));
    g_free(event_identity(event));
    event_destroy(event);
}

// The input is messages, each behind its length in two bytes. Frees the decoder.
static inline void decode_all(Decoder *decoder, Wire *input)
{
    Step step = STEP_IDLE;
    while (input->rest.length > 0 && step != STEP_FAILED) {
        size_t length = wire_number(input, 2);
        Text message = wire_bytes(input, MIN(length, input->rest.length));
        // A copy of the exact size, so that the sanitizer sees a read past its end.
        g_autofree char *copy = g_memdup2(message.data, message.length);
        g_autoptr(GError) error = NULL;
        step = decoder->feed(decoder, (Text){copy ? copy : "", message.length}, &error) ? STEP_ROW : STEP_FAILED;
        while (step == STEP_ROW || step == STEP_POSITION) {
            Item item = {0};
            step = decoder->next(decoder, &item, &error);
            if (step == STEP_ROW)
                consume_event(event_from_row(&item.row));
        }
        g_assert_true((step == STEP_FAILED) == (error != NULL));
    }
    decoder->free(decoder);
}
