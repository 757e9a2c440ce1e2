#include "kafka/pool.h"

#include <sys/eventfd.h>
#include <unistd.h>

// How long a new client can take to get its producer id. Until then the solo client is quicker.
#define WARM_UP (600 * MILLISECOND)

Fleet *fleet_new(const Settings *settings)
{
    Fleet *fleet = g_new0(Fleet, 1);
    fleet->settings = settings;
    fleet->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    fleet->retired = g_ptr_array_new_with_free_func((GDestroyNotify)client_free);
    return fleet;
}

static void retire_all(Fleet *fleet)
{
    fleet_retire(fleet, fleet->spare);
    fleet_retire(fleet, fleet->bulk);
    fleet_retire(fleet, fleet->solo);
}

void fleet_free(Fleet *fleet)
{
    retire_all(fleet);
    g_ptr_array_unref(fleet->retired);
    close(fleet->wake_fd);
    g_free(fleet->credentials);
    g_free(fleet->last_error);
    g_free(fleet);
}

void fleet_retire(Fleet *fleet, Client *client)
{
    Client **posts[] = {&fleet->solo, &fleet->bulk, &fleet->spare};
    for (size_t i = 0; client && i < G_N_ELEMENTS(posts); i++) {
        if (*posts[i] == client) {
            g_ptr_array_add(fleet->retired, g_steal_pointer(posts[i]));
            client_purge(client);
        }
    }
    if (!fleet->bulk && fleet->spare) {
        fleet->bulk = g_steal_pointer(&fleet->spare);
        fleet->bulk_usable_at = fleet->bulk->created_at + WARM_UP;
    }
}

static void note_error(Fleet *fleet, const char *text)
{
    g_free(fleet->last_error);
    fleet->last_error = g_strdup(text);
}

void fleet_adopt_credentials(Fleet *fleet, Micros now)
{
    if (now < fleet->next_credential_check)
        return;
    fleet->next_credential_check = now + SECOND;
    g_autoptr(rd_kafka_conf_t) properties = properties_load(fleet->settings, NULL);
    g_autofree char *credentials = properties ? properties_fingerprint(properties) : NULL;
    if (credentials && g_strcmp0(credentials, fleet->credentials) != 0) {
        retire_all(fleet);
        g_clear_pointer(&fleet->credentials, g_free);
    }
}

static void handle_error(Fleet *fleet, Client *client, rd_kafka_event_t *event, Micros now)
{
    char reason[512];
    rd_kafka_resp_err_t fatal = rd_kafka_fatal_error(client->handle, reason, sizeof reason);
    if (fatal) {
        if (fatal != RD_KAFKA_RESP_ERR__GAPLESS_GUARANTEE)
            note_error(fleet, reason);
        fleet_retire(fleet, client);
    } else if (rd_kafka_event_error(event) != RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN || !fleet->last_error) {
        note_error(fleet, rd_kafka_event_error_string(event));
    }
    fleet_adopt_credentials(fleet, now);
}

static void poll_client(Fleet *fleet, Client *client, ReportHandler handler, void *context, Micros now)
{
    rd_kafka_event_t *event = NULL;
    while (client && (event = rd_kafka_queue_poll(client->reports, 0))) {
        if (rd_kafka_event_type(event) == RD_KAFKA_EVENT_ERROR)
            handle_error(fleet, client, event, now);
        const rd_kafka_message_t *report = NULL;
        while (rd_kafka_event_type(event) == RD_KAFKA_EVENT_DR && (report = rd_kafka_event_message_next(event))) {
            client->unreported--;
            handler(context, report, now);
        }
        rd_kafka_event_destroy(event);
    }
}

void fleet_poll(Fleet *fleet, ReportHandler handler, void *context, Micros now)
{
    eventfd_t wakes = 0;
    eventfd_read(fleet->wake_fd, &wakes);
    // Handling may move clients between posts, and a queue that is not drained never wakes us again.
    Client *clients[] = {fleet->solo, fleet->bulk, fleet->spare};
    for (size_t i = 0; i < G_N_ELEMENTS(clients); i++)
        poll_client(fleet, clients[i], handler, context, now);
    for (guint i = 0; i < fleet->retired->len; i++)
        poll_client(fleet, fleet->retired->pdata[i], handler, context, now);
}

bool fleet_needs_repair(const Fleet *fleet)
{
    return !fleet->solo || !fleet->bulk || !fleet->spare || fleet->retired->len > 0;
}

static bool create_missing(Fleet *fleet, Micros now, GError **error)
{
    g_autoptr(rd_kafka_conf_t) properties = properties_load(fleet->settings, error);
    if (!properties)
        return false;
    if (!fleet->credentials)
        fleet->credentials = properties_fingerprint(properties);
    if (!fleet->bulk)
        fleet->bulk_usable_at = fleet->solo ? now + WARM_UP : 0;
    Client **posts[] = {&fleet->solo, &fleet->bulk, &fleet->spare};
    for (size_t i = 0; i < G_N_ELEMENTS(posts); i++) {
        if (!*posts[i] && !(*posts[i] = client_new(properties, i ? CLIENT_BULK : CLIENT_SOLO, fleet->wake_fd, error)))
            return false;
    }
    return true;
}

bool fleet_repair(Fleet *fleet, Micros now)
{
    for (guint i = fleet->retired->len; i-- > 0;) {
        Client *client = fleet->retired->pdata[i];
        if (client->unreported > 0)
            client_purge(client);
        else
            g_ptr_array_remove_index_fast(fleet->retired, i);
    }
    if ((fleet->solo && fleet->bulk && fleet->spare) || now < fleet->next_creation)
        return false;
    // Clients that die at birth, as when the cluster refuses them a producer id, must not be made in a tight loop.
    fleet->next_creation = now + (fleet->solo ? 200 * MILLISECOND : SECOND);
    g_autoptr(GError) error = NULL;
    if (!create_missing(fleet, now, &error))
        note_error(fleet, error->message);
    return true;
}

void fleet_follow(Fleet *fleet, const char *topic, bool follow)
{
    Client *clients[] = {fleet->solo, fleet->bulk, fleet->spare};
    for (size_t i = 0; i < G_N_ELEMENTS(clients); i++) {
        if (clients[i] && follow)
            client_topic(clients[i], topic);
        else if (clients[i])
            client_forget_topic(clients[i], topic);
    }
}
