// The command line and the environment, checked. Read-only once parsed, so any thread may use it.
#pragma once

#include "clock.h"
#include "config/topic_template.h"
#include "error.h"

#define DEFAULT_TABLE "public.outbox_events"
#define NO_TOPIC "this command needs a topic; give --topic or set OUTBOX_TOPIC"

typedef enum {
    SOURCE_DECODER,
    SOURCE_PGOUTPUT,
    SOURCE_POLL,
} SourceKind;

typedef enum {
    ROLE_EVENT_ID,
    ROLE_AGGREGATE_ID,
    ROLE_PAYLOAD,
    ROLE_AGGREGATE_TYPE,
    ROLE_EVENT_TYPE,
    ROLE_TRACEPARENT,
    ROLE_CREATED_AT,
    ROLE_PUBLISHED_AT,
    ROLE_COUNT,
} Role;

// Something an event needs, and the columns that may supply it. The first that exists does.
typedef struct {
    char *name;
    GPtrArray *columns;
    guint chosen_count; // how many leading columns the user named
    bool may_vanish;    // the user has said that its column was dropped
} Field;

typedef struct {
    char **arguments; // the command and its operands
    char *dsn;        // as given by flag; see settings_dsn
    char *brokers;
    TopicTemplate *topic; // NULL if not given
    char *table;
    char *slot;
    SourceKind source;
    GPtrArray *fields; // of Field: one per Role, then one per extra header
    bool hold_on_poison;
    bool json_keys;
    Micros retention;
    Micros timeout;
    size_t stuck_buffer;   // bytes
    guint max_connections; // to one broker
    char *listen_host;
    uint16_t listen_port;
    char **properties;
    char *properties_path;
    bool json_logs;
    gboolean no_prefilter, no_upkeep, allow_unlimited_wal, ship_existing, skip_existing, manage_partitions;
    gboolean no_cork, accept_changes, acknowledge_loss, prune_published, allow_unordered_recovery;
    gboolean json, all, force, version;
} Settings;

// Prints the summary and the options, and exits, when asked for --help.
Settings *settings_parse(char **argv, const char *summary, GError **error);
void settings_free(Settings *settings);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Settings, settings_free)

// The connection string as it stands now, so that a rotated file is picked up. The caller frees it.
char *settings_dsn(const Settings *settings, GError **error);

const char *source_name(SourceKind source);
