#include "cmd/background.h"

#include "leader/health.h"
#include "observe/log.h"
#include "upkeep/upkeep.h"

#define NAP (SECOND / 2)

static int64_t number_or_absent(const json_t *value)
{
    return json_is_number(value) ? (int64_t)json_number_value(value) : METRIC_ABSENT;
}

// 0 if there is no time.
static int64_t unix_time(const json_t *value)
{
    g_autoptr(GDateTime) time =
        json_is_string(value) ? g_date_time_new_from_iso8601(json_string_value(value), NULL) : NULL;
    return time ? g_date_time_to_unix(time) : 0;
}

// Without `health` every such metric becomes absent.
static void publish(Metrics *metrics, const json_t *health)
{
    const json_t *letters = json_object_get(health, "dead_letters");
    metric_set(metrics, METRIC_DLQ_FAILED, number_or_absent(json_object_get(letters, "failed")));
    metric_set(metrics, METRIC_DLQ_HELD, number_or_absent(json_object_get(letters, "held")));
    metric_set(metrics, METRIC_DLQ_RETRYING, number_or_absent(json_object_get(letters, "retrying")));
    metric_set(metrics, METRIC_WAL_HELD, number_or_absent(json_object_get(health, "wal_held_bytes")));
    metric_set(metrics, METRIC_WAL_HEADROOM, number_or_absent(json_object_get(health, "wal_headroom_bytes")));
    metric_set(metrics, METRIC_DAYS_AHEAD, number_or_absent(json_object_get(health, "partition_days_ahead")));
    metric_set(metrics, METRIC_SLOT_LOST,
               health ? json_is_string(json_object_get(health, "slot_lost")) : METRIC_ABSENT);
    const json_t *loss = json_object_get(health, "possible_loss");
    metric_set(metrics, METRIC_LOSS_FROM, health ? unix_time(json_object_get(loss, "from")) : METRIC_ABSENT);
    metric_set(metrics, METRIC_LOSS_UNTIL, health ? unix_time(json_object_get(loss, "until")) : METRIC_ABSENT);
    metric_set(metrics, METRIC_POSSIBLE_LOSS, health ? json_is_object(loss) : METRIC_ABSENT);
}

static void end_term_if_due(Background *background, Db *db)
{
    Lsn position = background->end_term_at;
    bool reached = false;
    if (position)
        db_ask(db, "SELECT position >= $2 FROM outbox.slots WHERE slot = $1",
               PARAMS(background->settings->slot, lsn_digits(position).text), &reached, NULL);
    if (reached && atomic_compare_exchange_strong(&background->end_term_at, &position, 0))
        background->end_term();
}

// The review stores what the statistics show while they still do. Reading the health does not depend on it.
static json_t *look(Background *background, Db *db)
{
    db_run(db, "SELECT set_config('lock_timeout', '1s', true), outbox.review($1)", PARAMS(background->settings->slot),
           NULL);
    end_term_if_due(background, db);
    json_t *health = health_read(db, background->settings, NULL);
    g_autofree char *loss = health_describe_loss(health);
    if (loss)
        log_line(LOG_ERROR, "%s", loss);
    return health;
}

// A failure keeps the last values, so that an alert does not clear because the database went away. The relay logs why.
static void *watch_health(void *data)
{
    Background *background = data;
    Db *db = NULL;
    for (Micros due = 0;; g_usleep(NAP)) {
        Micros started = g_get_monotonic_time();
        if (!background->reports) {
            g_clear_pointer(&db, db_close);
            publish(background->metrics, NULL);
            due = 0;
        } else if (started >= due) {
            db = db ? db : db_connect(background->settings, MINUTE, NULL);
            g_autoptr(json_t) health = db ? look(background, db) : NULL;
            if (health)
                publish(background->metrics, health);
            else
                g_clear_pointer(&db, db_close);
            // Counting millions of dead letters takes a while, and must stay a small share of the server's time.
            due = started + CLAMP(20 * (g_get_monotonic_time() - started), 5 * SECOND, 30 * SECOND);
        }
    }
    return NULL;
}

static void *keep_up(void *data)
{
    Background *background = data;
    const Settings *settings = background->settings;
    Micros pause_after_failure = 0;
    for (Micros due = 0;; g_usleep(NAP)) {
        if (!background->keeps_up) {
            metric_set(background->metrics, METRIC_UPKEEP_FAILING, 0);
        } else if (g_get_monotonic_time() >= due) {
            g_autoptr(GError) error = NULL;
            bool succeeded = upkeep_pass(settings, &error);
            if (!succeeded)
                log_line(LOG_WARNING, "upkeep failed, and will be tried again: %s", error->message);
            metric_set(background->metrics, METRIC_UPKEEP_FAILING, !succeeded);
            pause_after_failure = succeeded ? 0 : CLAMP(2 * pause_after_failure, 5 * SECOND, 5 * MINUTE);
            due = g_get_monotonic_time() + (succeeded ? CLAMP(settings->retention, SECOND, HOUR) : pause_after_failure);
        }
    }
    return NULL;
}

void background_start(Background *background)
{
    g_thread_unref(g_thread_new("health", watch_health, background));
    if (!background->settings->no_upkeep)
        g_thread_unref(g_thread_new("upkeep", keep_up, background));
}
