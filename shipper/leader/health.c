#include "leader/health.h"

#include "leader/registration.h"

json_t *health_read(Db *db, const Settings *settings, GError **error)
{
    g_autoptr(PGresult) result = db_query(db, "SELECT outbox.health($1)", PARAMS(settings->slot), error);
    if (!result)
        return NULL;
    if (!db_text(result, 0, 0))
        return FAIL_NULL(error, ERROR_SETTINGS, SLOT_NOT_SET_UP, settings->slot);
    g_autofree char *text = g_utf8_make_valid(db_text(result, 0, 0), -1);
    return json_loads(text, 0, NULL);
}

char *health_describe_loss(const json_t *health)
{
    const json_t *loss = json_object_get(health, "possible_loss");
    if (!json_is_object(loss))
        return NULL;
    const char *from = json_string_value(json_object_get(loss, "from"));
    return g_strdup_printf("events committed between %s and %s may be lost: no slot had their WAL, and %s; rebuild "
                           "those that Kafka lacks, then run outbox-shipper init --acknowledge-loss",
                           from ? from : "an unknown time", json_string_value(json_object_get(loss, "until")),
                           json_string_value(json_object_get(loss, "cause")));
}
