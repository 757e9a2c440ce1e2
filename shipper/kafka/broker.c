#include "kafka/broker.h"

#define SPAN (250 * MILLISECOND)
#define FAR (6 * MILLISECOND)
#define LONGEST_GUESS (100 * MILLISECOND)
#define LEAST_PATIENCE (25 * MILLISECOND)

Broker *broker_new(guint index)
{
    Broker *broker = g_new0(Broker, 1);
    broker->index = index;
    return broker;
}

void broker_guess_round_trip(Broker *broker, Micros round_trip)
{
    if (!broker->answered_at)
        broker->usual = broker->shortest[0] = broker->shortest[1] = MIN(round_trip, LONGEST_GUESS);
}

void broker_give_seat(Broker *broker, Seat *seat)
{
    if (seat->broker == broker)
        return;
    if (seat->broker)
        seat->broker->seats_taken--;
    broker->seats_taken++;
    *seat = (Seat){broker, broker->seats_given++};
}

void broker_note_round(Broker *broker, Micros duration, Micros now)
{
    // A round that sat out an outage says nothing of the distance.
    duration = CLAMP(duration, 0, 2 * broker->usual + 50 * MILLISECOND);
    broker->usual += (duration - broker->usual) / 8;
    if (now - broker->span_began >= SPAN) {
        broker->shortest[1] = broker->shortest[0];
        broker->shortest[0] = duration;
        broker->span_began = now;
    }
    broker->shortest[0] = MIN(broker->shortest[0], duration);
    broker->answered_at = now;
}

Micros broker_round_trip(const Broker *broker)
{
    return MIN(broker->shortest[0], broker->shortest[1]);
}

bool broker_is_far(const Broker *broker)
{
    return broker_round_trip(broker) >= FAR;
}

Micros broker_patience(const Broker *broker)
{
    return MAX(LEAST_PATIENCE, 3 * broker->usual);
}
