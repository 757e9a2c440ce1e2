// Stands in for db/worker.c. A job runs at a step of its own, so anything can happen before it and after it.
#include "db/worker.h"
#include "model.h"

struct Worker {
    Job job;
    void *data;
    GError *failure;
    bool done;
};

static Worker only;

Worker *worker_new(G_GNUC_UNUSED const Settings *settings, G_GNUC_UNUSED const Db *beside,
                   G_GNUC_UNUSED const char *setup, G_GNUC_UNUSED int wake_fd)
{
    return &only;
}

void worker_free(Worker *worker)
{
    g_clear_error(&worker->failure);
    *worker = (Worker){0};
    world.worker_is_busy = false;
}

void worker_start(Worker *worker, Job job, void *data)
{
    g_assert_false(world.worker_is_busy);
    *worker = (Worker){job, data};
    world.worker_is_busy = true;
}

bool worker_step(void)
{
    if (!world.worker_is_busy || only.done)
        return false;
    only.job(NULL, only.data, &only.failure);
    only.done = true;
    return true;
}

bool worker_is_done(const Worker *worker)
{
    return worker->done;
}

bool worker_finish(Worker *worker, GError **error)
{
    worker->done = world.worker_is_busy = false;
    *error = g_steal_pointer(&worker->failure);
    return !*error;
}

bool worker_is_broken(G_GNUC_UNUSED const Worker *worker)
{
    return false;
}
