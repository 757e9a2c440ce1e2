// What all clients of a producer share: how they log in, which cluster they may write to, and its metadata.
#pragma once

#include "kafka/async_client.h"
#include "kafka/rounds.h"

typedef struct {
    const Settings *settings;
    Rounds *rounds;
    int wake_fd;
    char *last_error; // NULL if there has been none since the owner cleared it

    char *credentials; // the fingerprint that the clients were made with
    Micros next_credential_check;

    char *id;          // as last seen
    char *required_id; // NULL for any

    AsyncClient *client; // for metadata; may be NULL for a while
    bool closing;
    bool creates_topics;
    guint named_topics;
    Micros next_lookup, rested_at;
} Cluster;

Cluster *cluster_new(const Settings *settings, Rounds *rounds);
void cluster_free(Cluster *cluster);

// NULL if the properties cannot be read now.
AsyncClient *cluster_open_client(Cluster *cluster, ClientKind kind);
void cluster_note_error(Cluster *cluster, const char *text, Micros now);
// Returns whether it is fatal to the client.
bool cluster_note_error_event(Cluster *cluster, const Client *client, rd_kafka_event_t *event, Micros now);

bool cluster_is_other(const Cluster *cluster);
// Whether the client is connected to the cluster that events are meant for.
bool cluster_admits(const Cluster *cluster, const Client *client);

// Takes in any answer; asks when that is due, and returns when to be called again at the latest.
void cluster_receive(Cluster *cluster, Micros now);
Micros cluster_advance(Cluster *cluster, Micros now);
