// Runs statements that may be slow beside a loop that must not wait: one job at a time, on a thread and a connection of
// its own. The job's data belongs to that thread from worker_start until worker_finish.
#pragma once

#include "db/db.h"

typedef bool (*Job)(Db *db, void *data, GError **error);

typedef struct Worker Worker;

// Connects to the same server as `beside` for its first job, and runs `setup` there. It writes to the eventfd `wake_fd`
// when a job is done. It borrows its arguments.
Worker *worker_new(const Settings *settings, const Db *beside, const char *setup, int wake_fd);
// Breaks off a job that is running, and waits for its thread.
void worker_free(Worker *worker);

void worker_start(Worker *worker, Job job, void *data);
bool worker_is_busy(const Worker *worker); // until worker_finish
bool worker_is_done(const Worker *worker); // worker_finish is due
// Returns what the job returned.
bool worker_finish(Worker *worker, GError **error);

// After a failed job: whether the connection is to blame.
bool worker_is_broken(const Worker *worker);
