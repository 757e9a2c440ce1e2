#include "config/spelling.h"

#include <string.h>

#include "config/text.h"

#define PREFIX "OUTBOX_"
#define KAFKA "KAFKA"
#define LONGEST_NAME 64

// How many letters must be added, dropped, replaced or swapped with a neighbour to turn one name into the other.
static size_t edit_distance(const char *a, const char *b)
{
    size_t a_length = strlen(a);
    size_t b_length = strlen(b);
    if (a_length > LONGEST_NAME || b_length > LONGEST_NAME)
        return LONGEST_NAME;

    size_t cost[LONGEST_NAME + 1][LONGEST_NAME + 1]; // between the first i letters of a and the first j of b
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            size_t best = MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = MIN(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[a_length][b_length];
}

// What follows the prefix, in capitals and without separators. The caller frees it.
static char *letters_of(const char *variable)
{
    GString *letters = g_string_new(NULL);
    for (const char *c = variable + strlen(PREFIX); *c; c++) {
        if (g_ascii_isalnum(*c))
            g_string_append_c(letters, g_ascii_toupper(*c));
    }
    return g_string_free(letters, FALSE);
}

// The known variable, or its _FILE twin, that is nearest and near enough; NULL if none is. The caller frees it.
static char *find_near_miss(const char *variable, const char *const *known)
{
    static const char *const suffixes[] = {"", "_FILE"};
    g_autofree char *written = letters_of(variable);
    char *nearest = NULL;
    size_t nearest_distance = G_MAXSIZE;
    for (; *known; known++) {
        // Short names are two letters from too many other words.
        size_t tolerance = strlen(*known + strlen(PREFIX)) > 5 ? 2 : 1;
        for (size_t i = 0; i < G_N_ELEMENTS(suffixes); i++) {
            g_autofree char *candidate = g_strconcat(*known, suffixes[i], NULL);
            g_autofree char *letters = letters_of(candidate);
            size_t distance = edit_distance(written, letters);
            if (distance <= tolerance && distance < nearest_distance) {
                nearest_distance = distance;
                g_free(nearest);
                nearest = g_steal_pointer(&candidate);
            }
        }
    }
    return nearest;
}

// What the variable was probably meant to be, or NULL. The caller frees it.
static char *find_meaning(const char *variable, const char *const *known, const char *const *unset)
{
    char *near_miss = find_near_miss(variable, known);
    if (near_miss)
        return near_miss;

    g_autofree char *capitals = g_ascii_strup(variable, -1);
    for (; *unset; unset++) {
        if (g_str_has_prefix(capitals, *unset) && capitals[strlen(*unset)] == '_')
            return g_strdup(*unset);
    }

    g_auto(GStrv) words = g_strsplit(capitals + strlen(PREFIX), "_", 2);
    if (words[0] && words[1] && edit_distance(words[0], KAFKA) <= 1)
        return g_strconcat(PREFIX KAFKA "_", words[1], NULL);
    return NULL;
}

static bool is_read(const char *variable, const char *const *known)
{
    g_autofree char *stem = g_strdup(variable);
    if (g_str_has_suffix(stem, "_FILE"))
        *strrchr(stem, '_') = '\0';
    return g_strv_contains(known, stem) || g_str_has_prefix(variable, PREFIX KAFKA "_");
}

bool spelling_check_environment(const char *const *known, const char *const *unset, GError **error)
{
    g_auto(GStrv) variables = g_listenv();
    for (char **variable = variables; *variable; variable++) {
        if (g_ascii_strncasecmp(*variable, PREFIX, strlen(PREFIX)) != 0 || !*g_getenv(*variable))
            continue;
        if (is_read(*variable, known) || environment_is_service_link(*variable))
            continue;
        g_autofree char *meaning = find_meaning(*variable, known, unset);
        if (meaning)
            return FAIL(error, ERROR_SETTINGS, "variable %s sets no option; rename it to %s, or unset it", *variable,
                        meaning);
    }
    return true;
}
