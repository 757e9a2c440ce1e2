// Where a slot's records go and what they look like: the cluster, the topic, the key and the headers.
#pragma once

#include "record/table.h"

// Fails, saying what differs, if the slot is bound to another topic, another key, or headers that would be missing.
bool destination_verify(Db *db, const Settings *settings, const Table *table, GError **error);
// The same for two cluster ids. `ours` is NULL if it is not known yet.
bool destination_verify_cluster(const char *bound, const char *ours, const Settings *settings, GError **error);

// For a new leader whose options have been verified.
bool destination_remember(Db *db, const Settings *settings, const Table *table, const char *epoch, GError **error);

// Binds the slot to these options, and fences the leader. Without --topic the topic stays, and without `cluster` the
// cluster does. `changes` gets a sentence for each change; if there is none, nothing is done.
bool destination_accept(Db *db, const Settings *settings, const Table *table, const char *cluster, GPtrArray *changes,
                        GError **error);
