// `status`: reads the database alone, so it works whether or not a shipper is running.
#include "cmd/commands.h"

static char *size_text(const json_t *bytes, const char *otherwise)
{
    return json_is_number(bytes)
               ? g_format_size_full((guint64)MAX(json_number_value(bytes), 0), G_FORMAT_SIZE_IEC_UNITS)
               : g_strdup(otherwise);
}

static char *duration_text(double seconds)
{
    if (seconds >= 2 * 86400)
        return g_strdup_printf("%.0f days", seconds / 86400);
    if (seconds >= 2 * 3600)
        return g_strdup_printf("%.1f hours", seconds / 3600);
    return seconds >= 120 ? g_strdup_printf("%.0f minutes", seconds / 60) : g_strdup_printf("%.0f s", seconds);
}

static void print_wal(const json_t *health)
{
    g_autofree char *held = size_text(json_object_get(health, "wal_held_bytes"), "none");
    g_autofree char *headroom = size_text(json_object_get(health, "wal_headroom_bytes"), "unlimited");
    g_autofree char *rate = size_text(json_object_get(health, "wal_bytes_per_second"), "0 bytes");
    say("WAL held:      %s; headroom %s", held, headroom);
    const json_t *left = json_object_get(health, "seconds_until_wal_limit");
    g_autofree char *time = duration_text(json_number_value(left));
    if (json_is_number(left))
        say("Time left:     Kafka can stay down for %s at %s of WAL a second; after that, events come from the table",
            time, rate);
}

static void print_lag(const json_t *health)
{
    const json_t *seconds = json_object_get(health, "lag_seconds");
    g_autofree char *age = duration_text(json_number_value(seconds));
    g_autofree char *bytes = size_text(json_object_get(health, "lag_bytes"), NULL);
    g_autofree char *wal = bytes ? g_strdup_printf("; %s of WAL", bytes) : g_strdup("");
    say("Lag:           %s%s", json_is_number(seconds) ? age : "time unknown until a shipper reads the events", wal);
}

static void print_health(const json_t *health)
{
    bool running = json_is_true(json_object_get(health, "running"));
    const char *source = json_string_value(json_object_get(health, "source"));
    const char *loss = json_string_value(json_object_get(health, "slot_lost"));
    say("Slot:          %s (%s, %s)", json_string_value(json_object_get(health, "slot")), source,
        json_string_value(json_object_get(health, "table")));
    say("Shipper:       %s%s", running ? "running" : "not running",
        json_is_true(json_object_get(health, "recovering")) ? "; events are to be sent from the table" : "");
    const char *trouble = json_string_value(json_object_get(health, "trouble"));
    if (trouble)
        say("Trouble:       %s", trouble);
    const char *decoding_error = json_string_value(json_object_get(health, "decoding_error"));
    if (decoding_error)
        say("Decoding:      %s; " DECODING_PLAN, decoding_error);
    g_autofree char *possible_loss = health_describe_loss(health);
    if (possible_loss)
        say("Possible loss: %s", possible_loss);

    print_lag(health);
    if (loss)
        say("Slot lost:     %s", loss);
    else if (!g_str_equal(source, source_name(SOURCE_POLL)))
        print_wal(health);

    const json_t *letters = json_object_get(health, "dead_letters");
    say("Dead letters:  %.0f failed, %.0f held, %.0f retrying", json_number_value(json_object_get(letters, "failed")),
        json_number_value(json_object_get(letters, "held")), json_number_value(json_object_get(letters, "retrying")));
    const json_t *days = json_object_get(health, "partition_days_ahead");
    if (json_is_number(days))
        say("Partitions:    %.0f days ahead", json_number_value(days));
}

bool command_status(const Settings *settings, GError **error)
{
    g_autoptr(Db) db = command_connect(settings, COMMAND_TIMEOUT, error);
    g_autoptr(json_t) health = db ? health_read(db, settings, error) : NULL;
    if (!health)
        return false;
    if (settings->json)
        print_json(health, JSON_INDENT(2));
    else
        print_health(health);
    return true;
}
