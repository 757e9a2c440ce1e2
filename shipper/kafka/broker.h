// How long one broker takes to answer, and the partitions that wait for a connection to it.
#pragma once

#include <glib.h>

#include "clock.h"

typedef struct Broker {
    guint index; // brokers are numbered from 0 as they become known
    GQueue waiting;
    Micros answered_at;
    Micros usual;       // a moving average of its rounds
    Micros shortest[2]; // in the current and the previous span of time
    Micros span_began;
} Broker;

// `round_trip` is a guess, which serves until it has answered.
Broker *broker_new(guint index, Micros round_trip);
void broker_note_round(Broker *broker, Micros duration, Micros now);

// The shortest of its recent rounds. Unlike the average it does not rise with our own load.
Micros broker_round_trip(const Broker *broker);

// A silence longer than this is unusual for it.
Micros broker_patience(const Broker *broker);
