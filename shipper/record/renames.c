// A table does not say that a column was renamed. One that has gone while an unknown one has come is taken for renamed,
// and the user is asked. Going on without it could let an event overtake its aggregate's dead letter.
#include "record/mapping.h"

static const char *first_present(const Field *wanted, Layout layout)
{
    for (guint i = 0; i < wanted->columns->len; i++) {
        if (layout_find(layout, wanted->columns->pdata[i]) >= 0)
            return wanted->columns->pdata[i];
    }
    return NULL;
}

static bool has_stranger(const Settings *settings, Layout layout, Layout known)
{
    for (size_t i = 0; i < layout.count; i++) {
        bool accounted_for = layout.columns[i].of_child || layout_find(known, layout.columns[i].name) >= 0;
        for (guint field = 0; field < settings->fields->len && !accounted_for; field++)
            accounted_for =
                g_strcmp0(first_present(settings->fields->pdata[field], layout), layout.columns[i].name) == 0;
        if (!accounted_for)
            return true;
    }
    return false;
}

// These roles name an event's aggregate, its identity and its place in a scan, so none may vanish or move unnoticed.
bool mapping_refuse_renames(const Settings *settings, Layout layout, Layout known, GError **error)
{
    static const Role guarded[] = {ROLE_EVENT_ID, ROLE_AGGREGATE_TYPE, ROLE_EVENT_TYPE, ROLE_CREATED_AT};
    for (size_t i = 0; i < G_N_ELEMENTS(guarded); i++) {
        const Field *wanted = settings->fields->pdata[guarded[i]];
        const char *before = first_present(wanted, known);
        const char *now = first_present(wanted, layout);
        bool vanished = before && layout_find(layout, before) < 0 && (!now || layout_find(known, now) >= 0);
        if (vanished && !wanted->may_vanish && has_stranger(settings, layout, known))
            return FAIL(error, ERROR_SCHEMA_CHANGED,
                        "column \"%s\" of the outbox seems to have been renamed; name it with --column %s=NAME, or "
                        "pass --column %s= if it was dropped",
                        before, wanted->name, wanted->name);
    }
    return true;
}
