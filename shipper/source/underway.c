// A row stays unpublished while its event is on its way, so each poll lists it again and must know it. Its id will not
// do, which may be NULL or repeated. Nor will its place alone, which an UPDATE or VACUUM FULL changes.
//
// So a row is known by its origin, which is exact, and is followed when that changes. A listing is one snapshot. If it
// lacks the origin of one row that is under way, and has one unknown origin with the same hash, that is the same row.
// With more than one of either there is doubt, and they are read as new rows: a repeat is better than a loss.
//
// A row that has been marked is followed only into a version that the marking transaction itself wrote, which means
// that a trigger has undone the mark. If anyone else clears the mark, the row is sent again.
#include "source/underway.h"

// One refusal may be a deadlock.
enum {
    REFUSAL_LIMIT = 3
};

struct Underway {
    GHashTable *by_cursor; // owns each Flight
    GQueue settled[2];     // those not yet tried, and those to be tried again
    guint64 rows_read;
    guint64 listings;
    guint marked;  // how many are in that state
    guint refused; // how many have reached the limit
};

// The rows under way that a listing lacks, and its unknown rows, that have one hash.
typedef struct {
    Flight *missing;
    guint missing_count;
    guint unknown_count;
    bool being_marked;
} Namesakes;

Underway *underway_new(void)
{
    Underway *underway = g_new0(Underway, 1);
    underway->by_cursor = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, g_free);
    return underway;
}

void underway_free(Underway *underway)
{
    g_hash_table_unref(underway->by_cursor);
    g_free(underway);
}

const Flight *underway_add(Underway *underway, const char *origin)
{
    Flight *flight = g_new0(Flight, 1);
    flight->link.data = flight;
    flight->number = ++underway->rows_read;
    g_snprintf(flight->cursor, sizeof flight->cursor, "%" G_GUINT64_FORMAT, flight->number);
    g_strlcpy(flight->origin, origin, sizeof flight->origin);
    g_hash_table_insert(underway->by_cursor, flight->cursor, flight);
    return flight;
}

static GQueue *queue_of(Underway *underway, const Flight *flight)
{
    return &underway->settled[flight->attempts > 0];
}

static void enqueue(Underway *underway, Flight *flight)
{
    flight->state = FLIGHT_SETTLED;
    g_queue_push_tail_link(queue_of(underway, flight), &flight->link);
}

void underway_settle(Underway *underway, const char *cursor)
{
    Flight *flight = g_hash_table_lookup(underway->by_cursor, cursor);
    g_assert(flight && flight->state == FLIGHT_SENDING);
    enqueue(underway, flight);
}

guint underway_unmarked(const Underway *underway)
{
    return underway->settled[0].length + underway->settled[1].length;
}

bool underway_is_refused(const Underway *underway)
{
    return underway->refused > 0;
}

static void *aggregate_of(const Flight *flight)
{
    const char *field = flight->origin;
    for (int i = 0; i < 3; i++)
        field = strchr(field, ' ') + 1;
    return GINT_TO_POINTER((int)g_ascii_strtoll(field, NULL, 10));
}

static int compare_numbers(const void *a, const void *b, G_GNUC_UNUSED void *data)
{
    return ((const Flight *)a)->number < ((const Flight *)b)->number ? -1 : 1;
}

// An aggregate's rows are marked in order, so one whose aggregate has a row among the retries joins those.
GPtrArray *underway_take(Underway *underway, bool retries, guint limit)
{
    GQueue *queue = &underway->settled[retries];
    g_autoptr(GHashTable) delayed = g_hash_table_new(NULL, NULL);
    if (retries)
        g_queue_sort(queue, compare_numbers, NULL);
    for (GList *link = underway->settled[true].head; link && !retries; link = link->next)
        g_hash_table_add(delayed, aggregate_of(link->data));
    GPtrArray *flights = g_ptr_array_new();
    while (queue->head && flights->len < limit) {
        Flight *flight = g_queue_pop_head_link(queue)->data;
        flight->attempts++;
        if (g_hash_table_contains(delayed, aggregate_of(flight))) {
            enqueue(underway, flight);
        } else {
            flight->state = FLIGHT_MARKING;
            g_ptr_array_add(flights, flight);
        }
    }
    return flights;
}

void underway_marked(Underway *underway, Flight *flight, const char *xmin)
{
    g_assert(flight->state == FLIGHT_MARKING);
    flight->state = FLIGHT_MARKED;
    underway->marked++;
    flight->marked_in = underway->listings;
    g_strlcpy(flight->marked_by, xmin, sizeof flight->marked_by);
}

void underway_not_marked(Underway *underway, Flight *flight, bool refused)
{
    g_assert(flight->state == FLIGHT_MARKING || flight->state == FLIGHT_MARKED);
    underway->marked -= flight->state == FLIGHT_MARKED;
    if (refused && ++flight->refusals == REFUSAL_LIMIT)
        underway->refused++;
    enqueue(underway, flight);
}

guint underway_begin_listing(Underway *underway)
{
    underway->listings++;
    return g_hash_table_size(underway->by_cursor) - underway->marked;
}

static const char *hash_of(const char *origin)
{
    return strrchr(origin, ' ') + 1;
}

static bool has_xmin(const char *origin, const char *xmin)
{
    const char *field = strchr(strchr(origin, ' ') + 1, ' ') + 1;
    return g_str_has_prefix(field, xmin) && field[strlen(xmin)] == ' ';
}

// The indexes of the origins that no row under way has.
static GArray *find_unknown(Underway *underway, const char *const *origins, guint count)
{
    g_autoptr(GHashTable) by_origin = g_hash_table_new(g_str_hash, g_str_equal);
    GHashTableIter iterator;
    Flight *flight = NULL;
    for (g_hash_table_iter_init(&iterator, underway->by_cursor);
         g_hash_table_iter_next(&iterator, NULL, (void **)&flight);) {
        // A listing that began after the mark cannot have that version, but VACUUM FULL may give its twin that place.
        if (flight->state != FLIGHT_MARKED || flight->marked_in == underway->listings)
            g_hash_table_insert(by_origin, flight->origin, flight);
    }
    GArray *unknown = g_array_new(FALSE, FALSE, sizeof(guint));
    for (guint i = 0; i < count; i++) {
        flight = g_hash_table_lookup(by_origin, origins[i]);
        if (flight)
            flight->listed_in = underway->listings;
        else
            g_array_append_val(unknown, i);
    }
    return unknown;
}

static GHashTable *group_missing(const Underway *underway)
{
    GHashTable *by_hash = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);
    GHashTableIter iterator;
    Flight *flight = NULL;
    for (g_hash_table_iter_init(&iterator, underway->by_cursor);
         g_hash_table_iter_next(&iterator, NULL, (void **)&flight);) {
        if (flight->listed_in == underway->listings)
            continue;
        Namesakes *namesakes = g_hash_table_lookup(by_hash, hash_of(flight->origin));
        if (!namesakes) {
            namesakes = g_new0(Namesakes, 1);
            g_hash_table_insert(by_hash, g_strdup(hash_of(flight->origin)), namesakes);
        }
        namesakes->missing = flight;
        namesakes->missing_count++;
        namesakes->being_marked |= flight->state == FLIGHT_MARKING;
    }
    return by_hash;
}

// Returns whether the origin is that of the missing row.
static bool follow(Underway *underway, const Namesakes *namesakes, const char *origin)
{
    Flight *flight = namesakes->missing;
    if (namesakes->missing_count > 1 || namesakes->unknown_count > 1)
        return false;
    if (flight->state == FLIGHT_MARKED && !has_xmin(origin, flight->marked_by))
        return false;
    if (flight->state == FLIGHT_MARKED)
        underway_not_marked(underway, flight, true);
    g_strlcpy(flight->origin, origin, sizeof flight->origin);
    flight->listed_in = underway->listings;
    return true;
}

// Forgets the rows whose mark has held, and the settled ones that someone else has deleted or marked.
static void forget_finished(Underway *underway, bool complete)
{
    GHashTableIter iterator;
    Flight *flight = NULL;
    for (g_hash_table_iter_init(&iterator, underway->by_cursor);
         g_hash_table_iter_next(&iterator, NULL, (void **)&flight);) {
        bool has_held = flight->state == FLIGHT_MARKED && flight->marked_in < underway->listings;
        bool is_gone = flight->state == FLIGHT_SETTLED && complete && flight->listed_in < underway->listings;
        if (is_gone)
            g_queue_unlink(queue_of(underway, flight), &flight->link);
        if (has_held || is_gone) {
            underway->marked -= has_held;
            underway->refused -= flight->refusals >= REFUSAL_LIMIT;
            g_hash_table_iter_remove(&iterator);
        }
    }
}

GArray *underway_sift(Underway *underway, const char *const *origins, guint count, bool complete)
{
    g_autoptr(GArray) unknown = find_unknown(underway, origins, count);
    g_autoptr(GHashTable) by_hash = group_missing(underway);
    for (guint i = 0; i < unknown->len; i++) {
        Namesakes *namesakes = g_hash_table_lookup(by_hash, hash_of(origins[g_array_index(unknown, guint, i)]));
        if (namesakes)
            namesakes->unknown_count++;
    }
    GArray *fresh = g_array_new(FALSE, FALSE, sizeof(guint));
    bool undecided = false;
    for (guint i = 0; i < unknown->len; i++) {
        guint index = g_array_index(unknown, guint, i);
        const Namesakes *namesakes = g_hash_table_lookup(by_hash, hash_of(origins[index]));
        // Whether this is the row that is being marked shows once that has ended. Nothing may overtake it meanwhile.
        if (namesakes && namesakes->being_marked)
            undecided = true;
        else if (!(namesakes && follow(underway, namesakes, origins[index])) && !undecided)
            g_array_append_val(fresh, index);
    }
    forget_finished(underway, complete);
    return fresh;
}
