#include "fuzzer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Wire input = {.rest = {(const char *)data, size}};
    uint64_t choices = wire_number(&input, 1);
    decode_all(frame_decoder_new(fuzzed_settings(choices & 1), &sample_table), &input);
    return 0;
}
