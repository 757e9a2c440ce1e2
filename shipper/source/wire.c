#include "source/wire.h"

Text wire_bytes(Wire *wire, size_t length)
{
    if (length > wire->rest.length) {
        *wire = (Wire){{"", 0}, true};
        return wire->rest;
    }
    Text bytes = {wire->rest.data, length};
    wire->rest = (Text){bytes.data + length, wire->rest.length - length};
    return bytes;
}

uint64_t wire_number(Wire *wire, size_t size)
{
    Text bytes = wire_bytes(wire, size);
    uint64_t number = 0;
    for (size_t i = 0; i < bytes.length; i++)
        number = number << 8 | (guchar)bytes.data[i];
    return number;
}

const char *wire_string(Wire *wire)
{
    return wire_bytes(wire, strnlen(wire->rest.data, wire->rest.length) + 1).data;
}

bool server_message_parse(Text bytes, ServerMessage *message)
{
    Wire wire = {.rest = bytes};
    uint64_t type = wire_number(&wire, 1);
    *message = (ServerMessage){.is_keepalive = type == 'k'};
    if (message->is_keepalive) {
        message->wal_end = wire_number(&wire, 8);
        wire_bytes(&wire, 8); // the server's clock
        message->wants_reply = wire_number(&wire, 1);
    } else {
        wire_bytes(&wire, 16); // two positions
        message->sent_at = (Micros)(wire_number(&wire, 8) + POSTGRES_EPOCH);
        message->payload = wire.rest;
    }
    return !wire.overrun && (type == 'k' || type == 'w');
}

void status_message_build(char message[STATUS_MESSAGE_SIZE], Lsn position, Micros unix_time, bool wants_reply)
{
    uint64_t lsn = GUINT64_TO_BE(position);
    uint64_t fields[] = {lsn, lsn, lsn, GUINT64_TO_BE((uint64_t)(unix_time - POSTGRES_EPOCH))}; // write, flush, apply
    message[0] = 'r';
    memcpy(message + 1, fields, sizeof fields);
    message[STATUS_MESSAGE_SIZE - 1] = (char)wants_reply;
}
