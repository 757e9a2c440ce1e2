#include "config/dsn.h"

#include <libpq-fe.h>
#include <string.h>

G_DEFINE_AUTOPTR_CLEANUP_FUNC(PQconninfoOption, PQconninfoFree)

// The server cuts the names of roles and databases at 63 bytes, or at the character that holds that byte.
#define SHORTEST_CUT 60
#define LONGEST_CUT 63

static bool is_misread(const PQconninfoOption *option)
{
    if (g_str_equal(option->keyword, "port"))
        return option->val[strspn(option->val, G_CSET_DIGITS ", ")] != '\0';
    // A socket's name may hold an at sign, and a host's may not.
    return g_str_equal(option->keyword, "host") &&
           g_regex_match_simple("(^|,)[^,/@][^,]*@", option->val, G_REGEX_RAW, 0);
}

static bool is_well_formed(const char *dsn)
{
    g_autoptr(PQconninfoOption) parsed = PQconninfoParse(dsn, NULL);
    if (!parsed)
        return !strpbrk(dsn, "=/"); // a bare word is a database's name
    for (const PQconninfoOption *option = parsed; option->keyword; option++) {
        if (option->val && is_misread(option))
            return false;
    }
    return true;
}

bool dsn_check(const char *dsn, GError **error)
{
    if (is_well_formed(dsn))
        return true;
    return FAIL(error, ERROR_SETTINGS,
                "not a connection string; write it like \"host=db port=5432 dbname=shop user=me\" or "
                "postgresql://me@db:5432/shop, where a password's special characters are percent-encoded: %%2F for /, "
                "%%40 for @ and %%25 for %%");
}

bool dsn_resembles(const char *text)
{
    return g_regex_match_simple("postgres(ql)?://|://[^/]*:.*@|(^|[ ?&;])password *=", text,
                                G_REGEX_RAW | G_REGEX_CASELESS, 0);
}

// Adds the forms in which a message may repeat a value.
static void add_forms(GHashTable *keywords_by_form, const char *keyword, const char *value)
{
    g_hash_table_insert(keywords_by_form, g_strdup(value), (char *)keyword);
    for (size_t length = SHORTEST_CUT; length <= LONGEST_CUT; length++)
        g_hash_table_insert(keywords_by_form, g_strndup(value, length), (char *)keyword);

    // libpq takes lists apart, and the server its options.
    const char *separators = g_str_equal(keyword, "options") ? " \t\r\n=\\-," : ",";
    g_auto(GStrv) pieces = g_strsplit_set(value, separators, -1);
    for (char **piece = pieces; *piece; piece++)
        g_hash_table_insert(keywords_by_form, g_strdup(*piece), (char *)keyword);
}

static bool splits_a_word(const char *message, const char *at)
{
    return at > message && g_ascii_isalnum(at[-1]) && g_ascii_isalnum(at[0]);
}

// The length of the longest form that stands at this place of the message, or 0.
static size_t find_form(GHashTable *keywords_by_form, const char *message, const char *at, const char **keyword)
{
    size_t longest = 0;
    GHashTableIter each;
    void *form = NULL;
    void *its_keyword = NULL;
    g_hash_table_iter_init(&each, keywords_by_form);
    while (g_hash_table_iter_next(&each, &form, &its_keyword)) {
        size_t length = strlen(form);
        if (length > longest && strncmp(at, form, length) == 0 && !splits_a_word(message, at + length)) {
            longest = length;
            *keyword = its_keyword;
        }
    }
    return splits_a_word(message, at) ? 0 : longest;
}

char *dsn_conceal(const char *dsn, const char *message)
{
    g_autoptr(GHashTable) keywords_by_form = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autoptr(PQconninfoOption) parsed = PQconninfoParse(dsn, NULL);
    if (!parsed)
        add_forms(keywords_by_form, "dbname", dsn);
    for (const PQconninfoOption *option = parsed; option && option->keyword; option++) {
        // libpq never repeats what it knows for a password. To replace a word that equals it would give it away.
        if (option->val && *option->dispchar != '*')
            add_forms(keywords_by_form, option->keyword, option->val);
    }

    GString *concealed = g_string_new(NULL);
    for (const char *at = message; *at;) {
        const char *keyword = NULL;
        size_t length = find_form(keywords_by_form, message, at, &keyword);
        if (length > 0)
            g_string_append_printf(concealed, "<%s>", keyword);
        else
            g_string_append_c(concealed, *at);
        at += MAX(length, 1);
    }
    return g_string_free(concealed, FALSE);
}
