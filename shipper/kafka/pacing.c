// A backlog moves at one read-ahead for each round trip at best, so the read-ahead follows the round trip.
//
// A request costs the client and the broker as much as some fifty events do. Sending whatever is there at once is
// right for live events, but a backlog over many partitions would go in small batches and spend its time on requests.
// So while events pour in that are late already, a partition gathers its share of the read-ahead before it sends. That
// makes an event later by a quarter at most, and ends as soon as the source pauses.
#include "kafka/pacing.h"

// The floor is enough for full batches nearby. Reading further ahead only pushes events out of the processor's cache.
#define LEAST_READ_AHEAD ((size_t)2 << 20)
#define MOST_READ_AHEAD ((size_t)32 << 20)
// Three times what the fastest source yields.
#define READ_AHEAD_PER_MICROSECOND ((size_t)1000)
#define READ_AHEAD_PER_PARTITION ((size_t)320 << 10)

#define FLOOD_SPAN (50 * MILLISECOND)
#define SOURCE_PAUSE (10 * MILLISECOND)
#define LEAST_LATENESS (100 * MILLISECOND)
#define LONGEST_GATHERING (250 * MILLISECOND)

enum {
    FLOOD_EVENTS = 500 // within FLOOD_SPAN
};

Pacing pacing_initial(void)
{
    return (Pacing){.read_ahead = LEAST_READ_AHEAD};
}

void pacing_count_arrivals(Pacing *pacing, Micros now)
{
    if (pacing->new_arrivals > 0)
        pacing->last_arrival = now;
    pacing->arrivals += pacing->new_arrivals;
    pacing->new_arrivals = 0;
    if (pacing->arrivals < FLOOD_EVENTS)
        return;
    if (now - pacing->count_began < FLOOD_SPAN)
        pacing->flood_until = now + 2 * FLOOD_SPAN;
    pacing->arrivals = 0;
    pacing->count_began = now;
}

void pacing_follow(Pacing *pacing, Micros round_trip, guint busy_partitions)
{
    size_t bytes = MAX((size_t)round_trip * READ_AHEAD_PER_MICROSECOND, busy_partitions * READ_AHEAD_PER_PARTITION);
    pacing->read_ahead = CLAMP(bytes, LEAST_READ_AHEAD, MOST_READ_AHEAD);
}

Micros pacing_gathers_until(const Pacing *pacing)
{
    return MIN(pacing->flood_until, pacing->last_arrival + SOURCE_PAUSE);
}

bool pacing_gathers(const Pacing *pacing, const Partition *partition, guint busy_partitions, Micros now)
{
    if (now >= pacing_gathers_until(pacing) || partition->suspects)
        return false;
    const Event *newest = partition->queue.tail->data;
    Micros lateness = newest->content.committed_at ? now + pacing->to_unix - newest->content.committed_at : 0;
    if (lateness < LEAST_LATENESS || now - partition->last_progress >= MIN(lateness / 4, LONGEST_GATHERING))
        return false;
    // A quarter of the read-ahead is left for the rounds in flight.
    size_t count = partition->queue.length;
    return count * newest->footprint * busy_partitions < pacing->read_ahead / 4 * 3 &&
           count * newest->wire_size < partition->topic->batch_limit.bytes / 2;
}
