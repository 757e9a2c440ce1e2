// PostgreSQL's replication messages, read with bounds checks.
#pragma once

#include <stdbool.h>

#include "bytes.h"
#include "clock.h"

// PostgreSQL counts microseconds from the year 2000.
#define POSTGRES_EPOCH (946684800 * SECOND)

// Reading past the end sets `overrun` and yields zeros, so one check after the last read is enough.
typedef struct {
    Text rest;
    bool overrun;
} Wire;

Text wire_bytes(Wire *wire, size_t length);
// Big-endian, of 1 to 8 bytes.
uint64_t wire_number(Wire *wire, size_t size);
const char *wire_string(Wire *wire);

typedef struct {
    bool is_keepalive;
    bool wants_reply;
    Lsn wal_end;    // of a keepalive
    Text payload;   // otherwise: what the output plugin wrote,
    Micros sent_at; // and when, in Unix time by the server's clock
} ServerMessage;

bool server_message_parse(Text bytes, ServerMessage *message);

enum {
    STATUS_MESSAGE_SIZE = 34
};

void status_message_build(char message[STATUS_MESSAGE_SIZE], Lsn position, Micros unix_time, bool wants_reply);
