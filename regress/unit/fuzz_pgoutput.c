#include "fuzzer.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Wire input = {.rest = {(const char *)data, size}};
    uint64_t choices = wire_number(&input, 1);
    ValueFormat format = choices & 2 ? VALUES_UNCHECKED : VALUES_PLAIN;
    decode_all(pgoutput_decoder_new(fuzzed_settings(choices & 1), &sample_table, format), &input);
    return 0;
}
