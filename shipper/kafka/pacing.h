// How far to read ahead, and how long a partition gathers events before its next round. It does no I/O.
#pragma once

#include "kafka/topic.h"

typedef struct {
    size_t read_ahead;
    Micros to_unix;     // what to add to the time to get Unix time; the owner sets it
    guint new_arrivals; // the owner counts them up
    guint arrivals;
    Micros count_began, last_arrival, flood_until;
} Pacing;

Pacing pacing_initial(void);
void pacing_count_arrivals(Pacing *pacing, Micros now);
// Call it only on a delivery, so that an outage does not raise the read-ahead.
void pacing_follow(Pacing *pacing, Micros round_trip, guint busy_partitions);

// When all gathering ends, unless more events arrive.
Micros pacing_gathers_until(const Pacing *pacing);
// Whether the partition, which has events, should wait for more.
bool pacing_gathers(const Pacing *pacing, const Partition *partition, guint busy_partitions, Micros now);
