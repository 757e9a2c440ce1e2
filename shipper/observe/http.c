#include "observe/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>

#include "observe/log.h"

typedef struct {
    const char *host;
    uint16_t port;
    Metrics *metrics;
} Server;

static void reply(struct evhttp_request *request, int status, const char *reason, const char *body)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                      "text/plain; version=0.0.4; charset=utf-8");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add_printf(evhttp_request_get_output_buffer(request), "%s%s", body,
                            g_str_has_suffix(body, "\n") ? "" : "\n");
    evhttp_send_reply(request, status, reason, NULL);
}

static void serve_metrics(struct evhttp_request *request, void *metrics)
{
    g_autofree char *body = metrics_render(metrics);
    reply(request, HTTP_OK, "OK", body);
}

static void serve_liveness(struct evhttp_request *request, G_GNUC_UNUSED void *metrics)
{
    reply(request, HTTP_OK, "OK", "ok");
}

static void serve_readiness(struct evhttp_request *request, void *metrics)
{
    g_autofree char *problem = metrics_problem(metrics);
    if (problem)
        reply(request, HTTP_SERVUNAVAIL, "Service Unavailable", problem);
    else
        reply(request, HTTP_OK, "OK", "ok");
}

static void log_libevent(G_GNUC_UNUSED int severity, const char *message)
{
    log_line(LOG_WARNING, "libevent: %s", message);
}

static void *serve(void *data)
{
    const Server *server = data;
    struct event_base *base = event_base_new();
    struct evhttp *http = evhttp_new(base);
    evhttp_set_allowed_methods(http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(http, 16384);
    evhttp_set_max_body_size(http, 0);
    evhttp_set_timeout(http, 30);
    evhttp_set_cb(http, "/metrics", serve_metrics, server->metrics);
    evhttp_set_cb(http, "/livez", serve_liveness, NULL);
    evhttp_set_cb(http, "/readyz", serve_readiness, server->metrics);
    while (evhttp_bind_socket(http, server->host, server->port) != 0) {
        log_line(LOG_WARNING, "cannot listen on %s:%u: %s; choose another address with --listen", server->host,
                 server->port, g_strerror(errno));
        g_usleep(2 * SECOND);
    }
    event_base_dispatch(base);
    return NULL;
}

void http_start(const char *host, uint16_t port, Metrics *metrics)
{
    event_set_log_callback(log_libevent);
    Server server = {host, port, metrics};
    g_thread_unref(g_thread_new("http", serve, g_memdup2(&server, sizeof server)));
}
