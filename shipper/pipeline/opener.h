// The steps between two sources. They can take as long as someone's transaction stays open, so a worker takes them.
#pragma once

#include "db/worker.h"
#include "leader/recovery.h"

typedef struct {
    Lease *lease;
    int wake_fd; // written when opener_collect has something to collect
    Handover handover;

    // Once a source is open. The caller takes it out.
    Source *source;
    int walsender_pid;
    Lsn start;

    Worker *worker; // NULL between steps
    Lease own;      // a copy for the worker, which has its connection
} Opener;

// One step at a time. opener_open_stream starts at the stored position, or at the handover while that is not stored.
void opener_open_poll(Opener *opener);
void opener_open_stream(Opener *opener);
void opener_open_scan(Opener *opener);
// Call once every event of the scan is settled.
void opener_end_recovery(Opener *opener);

bool opener_is_busy(const Opener *opener);
// Ends the step if it is done, and brings the lease up to date.
bool opener_collect(Opener *opener, GError **error);
void opener_clear(Opener *opener);
