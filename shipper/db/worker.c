#include "db/worker.h"

#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define STATEMENT_TIMEOUT MINUTE

struct Worker {
    const Settings *settings;
    const Db *beside;
    const char *setup;
    int wake_fd;
    Db *db;
    atomic_int socket; // a copy of the connection's, which stays valid whatever libpq does; negative until connected
    atomic_bool cancelled;

    GThread *thread;
    Job job;
    void *data;
    GError *failure;
    atomic_bool done;
};

Worker *worker_new(const Settings *settings, const Db *beside, const char *setup, int wake_fd)
{
    Worker worker = {settings, beside, setup, wake_fd, .socket = -1};
    return g_memdup2(&worker, sizeof worker);
}

void worker_free(Worker *worker)
{
    worker->cancelled = true;
    if (worker->thread && !worker->done && worker->socket >= 0)
        shutdown(worker->socket, SHUT_RDWR);
    if (worker->thread)
        g_thread_join(worker->thread);
    g_clear_pointer(&worker->db, db_close);
    if (worker->socket >= 0)
        close(worker->socket);
    g_clear_error(&worker->failure);
    g_free(worker);
}

static bool open_connection(Worker *worker, GError **error)
{
    g_autoptr(Db) db = db_connect_beside(worker->settings, worker->beside, false, STATEMENT_TIMEOUT, error);
    if (!db || (worker->setup && !db_run(db, worker->setup, NO_PARAMS, error)))
        return false;
    worker->socket = dup(PQsocket(db->conn));
    worker->db = g_steal_pointer(&db);
    return true;
}

static void *run(void *data)
{
    Worker *worker = data;
    if ((worker->db || open_connection(worker, &worker->failure)) && !worker->cancelled) {
        bool succeeded = worker->job(worker->db, worker->data, &worker->failure);
        g_assert(succeeded == !worker->failure);
    }
    worker->done = true;
    eventfd_write(worker->wake_fd, 1);
    return NULL;
}

void worker_start(Worker *worker, Job job, void *data)
{
    g_assert(!worker->thread);
    worker->job = job;
    worker->data = data;
    worker->thread = g_thread_new("db-worker", run, worker);
}

bool worker_is_busy(const Worker *worker)
{
    return worker->thread != NULL;
}

bool worker_is_done(const Worker *worker)
{
    return worker->done;
}

bool worker_finish(Worker *worker, GError **error)
{
    g_thread_join(g_steal_pointer(&worker->thread));
    worker->done = false;
    if (!worker->failure)
        return true;
    g_propagate_error(error, g_steal_pointer(&worker->failure));
    return false;
}

bool worker_is_broken(const Worker *worker)
{
    return !worker->db || db_is_broken(worker->db);
}
