// The clients in use, kept alive: a solo one, a bulk one, and a spare to replace the bulk one without delay.
#pragma once

#include "kafka/client.h"

typedef void (*ReportHandler)(void *context, const rd_kafka_message_t *report, Micros now);

typedef struct {
    const Settings *settings;
    int wake_fd;
    Client *solo, *bulk, *spare; // each may be NULL for a while
    GPtrArray *retired;          // kept until all their events are reported
    Micros bulk_usable_at;
    Micros next_creation;
    Micros next_credential_check;
    char *credentials; // the fingerprint that the clients were made with
    char *last_error;  // NULL if there has been none since the owner cleared it
} Fleet;

Fleet *fleet_new(const Settings *settings);
void fleet_free(Fleet *fleet);

// Hands over every delivery report that has arrived.
void fleet_poll(Fleet *fleet, ReportHandler handler, void *context, Micros now);

// Takes a client out of use, and has it fail the events that it still holds. Harmless if it is already retired.
void fleet_retire(Fleet *fleet, Client *client);

// A client keeps the credentials that it was made with, so this retires all of them if those have been rotated.
void fleet_adopt_credentials(Fleet *fleet, Micros now);

// Replaces missing clients and frees finished ones. Returns whether it made any.
bool fleet_repair(Fleet *fleet, Micros now);
bool fleet_needs_repair(const Fleet *fleet);

// Makes every client follow a topic's metadata, so that none has to ask when it is needed; or stops that.
void fleet_follow(Fleet *fleet, const char *topic, bool follow);
