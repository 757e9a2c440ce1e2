// Tells a partition that is down from a cluster that is, and gives the stuck verdict. It does no I/O.
#pragma once

#include "kafka/producer.h"
#include "kafka/topic.h"

typedef struct {
    Micros silent_since; // 0 while the cluster answers
    Micros resumed_at;   // when the last outage ended
    Micros answered_at;
    Micros latest_asked; // of the requests that were answered
    GQueue unreported;   // of stuck partitions
} StuckWatch;

// A round or a lookup that began at `asked` was answered, or a lookup was not.
void stuck_note_answer(StuckWatch *watch, Micros asked, Micros now);
void stuck_note_lookup(StuckWatch *watch, bool answered, Micros asked, Micros now);

// Whether a partition that goes unanswered now is alone in that.
bool stuck_can_tell(const StuckWatch *watch, Micros now);

// Call it now and then for a partition that has had no answer since it was listed, for longer than `patience`.
bool stuck_is_overdue(const StuckWatch *watch, Partition *partition, Micros patience, Micros now);

// Marks the partition. Call it again whenever events have joined it.
void stuck_mark(StuckWatch *watch, Partition *partition);
void stuck_report(StuckWatch *watch, const Verdicts *verdicts, Micros now);
