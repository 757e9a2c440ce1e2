// How long one broker takes to answer, and the partitions that wait for a connection to it.
#pragma once

#include <glib.h>
#include <stdbool.h>

#include "clock.h"

typedef struct Broker {
    guint index; // brokers are numbered from 0 as they become known
    guint seats_given, seats_taken;
    GQueue waiting;
    Micros answered_at;
    Micros usual;       // a moving average of its rounds
    Micros shortest[2]; // in the current and the previous span of time
    Micros span_began;
} Broker;

// Numbers the partitions that are sent to a broker.
typedef struct {
    Broker *broker;
    guint number;
} Seat;

Broker *broker_new(guint index);
// The guess serves until it has answered.
void broker_guess_round_trip(Broker *broker, Micros round_trip);
// Changes nothing if the seat is at this broker already.
void broker_give_seat(Broker *broker, Seat *seat);
void broker_note_round(Broker *broker, Micros duration, Micros now);

// The shortest of its recent rounds. Unlike the average it does not rise with our own load.
Micros broker_round_trip(const Broker *broker);

// Whether a round trip is long beside a bulk client's linger.
bool broker_is_far(const Broker *broker);

// A silence longer than this is unusual for it.
Micros broker_patience(const Broker *broker);
