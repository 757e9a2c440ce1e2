// Turns what an output plugin writes into rows and positions. A decoder does no I/O.
#pragma once

#include "source/source.h"

typedef struct Decoder Decoder;

struct Decoder {
    // The message must stay valid until `next` returns STEP_IDLE.
    bool (*feed)(Decoder *decoder, Text message, GError **error);
    Step (*next)(Decoder *decoder, Item *item, GError **error);
    void (*free)(Decoder *decoder);
    bool in_transaction;
    bool table_changed; // the plugin has described the table anew; whoever acts on that clears it
    uint32_t xid;       // of the transaction in hand; 0 if its commit cannot be waiting for a standby
};

// Both borrow the settings and the table.
Decoder *frame_decoder_new(const Settings *settings, const Table *table);
Decoder *pgoutput_decoder_new(const Settings *settings, const Table *table, ValueFormat format);
