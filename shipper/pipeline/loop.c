#include "pipeline/loop.h"

#include <event2/event.h>
#include <glib.h>

typedef struct {
    struct event *event;
    bool fired;
} Watch;

struct Loop {
    struct event_base *base;
    struct event *timer;
    Micros timer_at;
    Watch watches[LOOP_WATCHES];
};

static void on_readable(G_GNUC_UNUSED int fd, G_GNUC_UNUSED short what, void *watch)
{
    ((Watch *)watch)->fired = true;
}

static void on_timer(G_GNUC_UNUSED int fd, G_GNUC_UNUSED short what, void *loop)
{
    ((Loop *)loop)->timer_at = NEVER;
}

Loop *loop_new(void)
{
    Loop *loop = g_new0(Loop, 1);
    // Unlike epoll, poll does not mind that libpq closes a socket while it is being watched.
    struct event_config *config = event_config_new();
    event_config_avoid_method(config, "epoll");
    loop->base = event_base_new_with_config(config);
    event_config_free(config);
    loop->timer = evtimer_new(loop->base, on_timer, loop);
    loop->timer_at = NEVER;
    return loop;
}

void loop_free(Loop *loop)
{
    for (int watch = 0; watch < LOOP_WATCHES; watch++)
        loop_watch(loop, watch, -1);
    event_free(loop->timer);
    event_base_free(loop->base);
    g_free(loop);
}

void loop_watch(Loop *loop, int watch, int fd)
{
    Watch *watched = &loop->watches[watch];
    if (watched->event && event_get_fd(watched->event) == fd)
        return;
    g_clear_pointer(&watched->event, event_free);
    if (fd >= 0) {
        watched->event = event_new(loop->base, fd, EV_READ | EV_PERSIST, on_readable, watched);
        event_add(watched->event, NULL);
    }
}

void loop_wait(Loop *loop, Micros deadline)
{
    for (int watch = 0; watch < LOOP_WATCHES; watch++)
        loop->watches[watch].fired = false;
    Micros now = g_get_monotonic_time();
    if (deadline > now && deadline < loop->timer_at) {
        Micros delay = deadline - now;
        evtimer_add(loop->timer, (&(struct timeval){delay / SECOND, delay % SECOND}));
        loop->timer_at = deadline;
    }
    event_base_loop(loop->base, EVLOOP_ONCE | (deadline > now ? 0 : EVLOOP_NONBLOCK));
}

bool loop_fired(const Loop *loop, int watch)
{
    return loop->watches[watch].fired;
}
