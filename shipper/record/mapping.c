// Each field, which is a role or an extra header, takes the first of its columns that a layout has: those that the user
// named, then the role's default names.
//
// A stream also yields rows from before a migration, whose layout is not today's. There a named column may be missing
// because it had not been added yet, or because it had another name. The first is fine, and the default names apply.
// The second shows as a column that today's table does not have, and stops the stream until the user gives that name.
#include "record/binding.h"

int layout_find(Layout layout, const char *name)
{
    for (size_t i = 0; i < layout.count; i++) {
        if (g_str_equal(layout.columns[i].name, name))
            return (int)i;
    }
    return -1;
}

// Whether the layout has no column of the outbox that today's table lacks.
static bool is_subset(Layout layout, Layout current)
{
    for (size_t i = 0; i < layout.count; i++) {
        if (!layout.columns[i].of_child && layout_find(current, layout.columns[i].name) < 0)
            return false;
    }
    return true;
}

static bool is_essential(const Settings *settings, guint field)
{
    switch (field) {
    case ROLE_EVENT_ID:
    case ROLE_AGGREGATE_ID:
    case ROLE_PAYLOAD:
        return true;
    case ROLE_PUBLISHED_AT:
        return settings->source == SOURCE_POLL;
    case ROLE_AGGREGATE_TYPE:
        return settings->topic && settings->topic->uses_aggregate_type;
    case ROLE_EVENT_TYPE:
        return settings->topic && settings->topic->uses_event_type;
    default:
        return false;
    }
}

static bool report_missing(const Field *wanted, guint field, Layout layout, const Layout *current, GError **error)
{
    g_autoptr(GString) present = g_string_new(NULL);
    for (size_t i = 0; i < layout.count; i++)
        g_string_append_printf(present, "%s%s", i ? ", " : "", layout.columns[i].name);
    const char *column = wanted->columns->pdata[0];
    if (field < ROLE_COUNT)
        return FAIL(error, ERROR_SCHEMA_CHANGED,
                    "the outbox has no column \"%s\" for %s; name one with --column %s=NAME (it has %s)", column,
                    wanted->name, wanted->name, present->str);
    if (!current)
        return FAIL(error, ERROR_SCHEMA_CHANGED,
                    "the outbox has no column \"%s\" for --header; correct that name, or add the column (it has %s)",
                    column, present->str);
    return FAIL(error, ERROR_SCHEMA_CHANGED,
                "an event has no column \"%s\", which seems to have been renamed; add --header COLUMN:%s with its "
                "other name (it has %s)",
                column, wanted->name, present->str);
}

static bool is_payload_type(uint32_t type)
{
    return type == TYPE_JSONB || type == TYPE_JSON || type == TYPE_TEXT || type == TYPE_VARCHAR || type == TYPE_BYTEA;
}

// The column as today's table has it, if that cannot be sent. pgoutput yields an array, but a scan would not.
static const Column *find_obstacle(const Column *column, const Layout *current)
{
    int today = current ? layout_find(*current, column->name) : -1;
    if (today >= 0 && current->columns[today].unprintable)
        return &current->columns[today];
    return column->unprintable ? column : NULL;
}

static bool report_obstacle(const Settings *settings, guint field, const Column *column, GError **error)
{
    const char *name = ((const Field *)settings->fields->pdata[field])->name;
    const char *obstacle = column->obstacle
                               ? column->obstacle
                               : "is virtual, or of a type that the plugin does not send, such as an array, a "
                                 "composite or a range;";
    g_autofree char *remedy = NULL;
    if (field >= ROLE_COUNT)
        remedy = g_strdup_printf("give header %s another column with --header", name);
    else if (is_essential(settings, field))
        remedy = g_strdup_printf("name another with --column %s=NAME", name);
    else
        remedy = g_strdup_printf("name another with --column %s=NAME, or go without with --column %s=", name, name);
    return FAIL(error, ERROR_SCHEMA_CHANGED, "column \"%s\" %s %s", column->name, obstacle, remedy);
}

static bool bind_field(Mapping *mapping, guint field, Layout layout, const Layout *current, GError **error)
{
    const Settings *settings = mapping->settings;
    const Field *wanted = settings->fields->pdata[field];
    bool essential = is_essential(settings, field);
    bool must_find_named = wanted->chosen_count > 0 && !wanted->may_vanish;
    for (guint i = 0; i < wanted->columns->len; i++) {
        bool named = i < wanted->chosen_count;
        // Today's table must have one of the names given, or a typo would select the default column.
        if (!named && must_find_named && !current)
            break;
        int index = layout_find(layout, wanted->columns->pdata[i]);
        if (index < 0 || layout.columns[index].of_child)
            continue;
        const Column *column = &layout.columns[index];
        const Column *unsendable = find_obstacle(column, current);
        if (unsendable && !named && wanted->may_vanish && !essential)
            continue;
        if (unsendable && (column->unprintable || !named))
            return report_obstacle(settings, field, unsendable, error);
        if (field == ROLE_PAYLOAD && !named && !is_payload_type(column->type))
            return FAIL(error, ERROR_SCHEMA_CHANGED,
                        "column \"%s\" is not jsonb, json, text or bytea; name another with --column payload=NAME, or "
                        "send it as text with --column payload=%s",
                        column->name, column->name);
        mapping->bindings[field].column = index;
        mapping->bindings[field].type = column->type;
        mapping->bindings[field].is_default = !named;
        return true;
    }
    if (essential || (must_find_named && (!current || !is_subset(layout, *current))))
        return report_missing(wanted, field, layout, current, error);
    return true;
}

// A default column that today's table still has was passed over on purpose, as an unredacted payload would be. So it
// does not stand in for a named column that may be there under another name.
static bool refuse_stand_ins(const Mapping *mapping, Layout layout, Layout current, GError **error)
{
    for (Role role = 0; role < ROLE_COUNT; role++) {
        const Field *wanted = mapping->settings->fields->pdata[role];
        const Binding *binding = &mapping->bindings[role];
        if (!binding->is_default || wanted->chosen_count == 0 || wanted->may_vanish)
            continue;
        const char *stand_in = layout.columns[binding->column].name;
        if (layout_find(current, stand_in) >= 0 && !is_subset(layout, current))
            return FAIL(
                error, ERROR_SCHEMA_CHANGED,
                "an event has no column \"%s\", which seems to have been renamed; add --column %s=NAME with its "
                "other name, or --column %s=%s to send that column instead",
                (const char *)wanted->columns->pdata[0], wanted->name, wanted->name, stand_in);
    }
    return true;
}

Mapping *mapping_new(const Settings *settings, Layout layout, const Layout *current, ValueFormat format, GError **error)
{
    guint count = settings->fields->len;
    g_autoptr(Mapping) mapping = g_new(Mapping, 1);
    *mapping = (Mapping){
        .settings = settings,
        .format = format,
        .field_count = count,
        .bindings = g_new(Binding, count),
        .texts = g_new(Text, count),
        .headers = g_new(Header, count),
        .topic = g_string_new(NULL),
        .key = g_string_new(NULL),
    };
    for (guint field = 0; field < count; field++)
        mapping->bindings[field] = (Binding){.column = -1, .scratch = g_string_new(NULL), .header = g_string_new(NULL)};
    for (guint field = 0; field < count; field++) {
        bool unused = field == ROLE_PUBLISHED_AT && settings->source != SOURCE_POLL;
        if (!unused && !bind_field(mapping, field, layout, current, error))
            return NULL;
    }
    if (current && !mapping_refuse_renames(settings, layout, *current, error))
        return NULL;
    if (current && !refuse_stand_ins(mapping, layout, *current, error))
        return NULL;
    return g_steal_pointer(&mapping);
}

void mapping_free(Mapping *mapping)
{
    for (guint field = 0; field < mapping->field_count; field++) {
        g_string_free(mapping->bindings[field].scratch, TRUE);
        g_string_free(mapping->bindings[field].header, TRUE);
    }
    g_string_free(mapping->topic, TRUE);
    g_string_free(mapping->key, TRUE);
    g_free(mapping->bindings);
    g_free(mapping->texts);
    g_free(mapping->headers);
    g_free(mapping);
}

int mapping_column(const Mapping *mapping, guint field)
{
    return mapping->bindings[field].column;
}
