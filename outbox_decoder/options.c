#include "postgres.h"

#include "commands/defrem.h"
#include "utils/builtins.h"
#include "utils/varlena.h"

#include "compat.h"
#include "options.h"

// Each parser returns whether the value is well formed.
typedef struct OptionParser {
    const char *name;
    bool (*parse)(Options *options, char *value);
    const char *expected;
} OptionParser;

static bool parse_version(Options *options, char *value)
{
    return strcmp(value, CppAsString2(WIRE_VERSION)) == 0;
}

static bool parse_table(Options *options, char *value)
{
    List *names;

    if (!SplitIdentifierString(value, '.', &names) || names == NIL || list_length(names) > 2)
        return false;
    if (list_length(names) == 2)
        options->schema = linitial(names);
    options->table = llast(names);
    return true;
}

static bool parse_columns(Options *options, char *value)
{
    options->all_columns = false;
    return SplitIdentifierString(value, ',', &options->columns);
}

static bool parse_prefilter(Options *options, char *value)
{
    return parse_bool(value, &options->prefilter);
}

static bool parse_cork(Options *options, char *value)
{
    return parse_bool(value, &options->cork);
}

static const OptionParser parsers[] = {
    {"version", parse_version, "This outbox_decoder writes version " CppAsString2(WIRE_VERSION) " only."},
    {"table", parse_table, "Write schema.table, with double quotes where SQL needs them."},
    {"columns", parse_columns, "Write names in double quotes, separated by commas."},
    {"prefilter", parse_prefilter, "Write on or off."},
    {"cork", parse_cork, "Write on or off."},
};

static const OptionParser *find_parser(const char *name)
{
    for (size_t i = 0; i < lengthof(parsers); i++)
        if (strcmp(name, parsers[i].name) == 0)
            return &parsers[i];
    ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("outbox_decoder has no option \"%s\"", name),
            errhint("The options are version, table, columns, prefilter and cork."));
}

Options options_parse(List *elements)
{
    Options options = {.schema = "public",
                       .table = "outbox_events",
                       .all_columns = true,
                       .prefilter = PREFILTER_IS_TESTED,
                       .cork = true};
    ListCell *cell;

    foreach (cell, elements) {
        DefElem *element = lfirst(cell);
        const OptionParser *parser = find_parser(element->defname);
        const char *value = defGetString(element);

        if (!parser->parse(&options, pstrdup(value)))
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("invalid value \"%s\" for outbox_decoder option \"%s\"", value, parser->name),
                    errhint("%s", parser->expected));
    }
    return options;
}

bool options_request_column(const Options *options, const char *name)
{
    ListCell *cell;

    foreach (cell, options->columns)
        if (strcmp(name, lfirst(cell)) == 0)
            return true;
    return options->all_columns;
}
