/*
 * Makes a broker on loopback look like one far away, whose replicas are elsewhere again.
 *
 *     far kafka|tls LISTEN_PORT BROKER_PORT
 *
 * Each request reaches the broker one round trip late. As Kafka does, it serves a connection one request at a time, and
 * it keeps each answer to a Produce request for the length of the hold, as a broker does under acks=all until its
 * replicas have the batch. TLS hides the requests, so with "tls" there is only the round trip.
 *
 * A line "ROUND_TRIP_US HOLD_US" on standard input sets both, for open connections too. It is answered with the most
 * connections that were open at once since the last such line. The program ends with its input.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum {
    LENGTH_BYTES = 4,
    TLS_PIECE_BYTES = 1 << 16,
    LARGEST_MESSAGE = 100 << 20,
};

/* A whole request or answer with its length in front; under TLS, whatever one read gave. */
typedef struct Message {
    struct Message *next;
    int64_t due;
    size_t size, filled;
    unsigned char bytes[];
} Message;

/* One end of a connection, and the messages that came from it. */
typedef struct {
    int fd;
    unsigned char length[LENGTH_BYTES];
    size_t length_filled;
    Message *partial, *first, *last;
} End;

static bool sees_requests;
static uint16_t broker_port;
static _Atomic int64_t round_trip, hold;
static pthread_mutex_t count_lock = PTHREAD_MUTEX_INITIALIZER;
static int open_connections, peak_connections;

static _Noreturn void fail(const char *what)
{
    perror(what);
    exit(1);
}

static int64_t microseconds_now(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static Message *new_message(size_t size)
{
    Message *message = malloc(sizeof *message + size);

    if (!message)
        fail("far: malloc");
    *message = (Message){.size = size};
    return message;
}

/* Returns false if the connection has ended. */
static bool read_some(int fd, unsigned char *bytes, size_t size, size_t *filled)
{
    ssize_t got = recv(fd, bytes + *filled, size - *filled, MSG_DONTWAIT);

    if (got > 0)
        *filled += (size_t)got;
    return got > 0 || (got < 0 && errno == EAGAIN);
}

static bool begin_message(End *end)
{
    uint32_t length;

    if (!sees_requests) {
        end->partial = new_message(TLS_PIECE_BYTES);
        return true;
    }
    if (!read_some(end->fd, end->length, LENGTH_BYTES, &end->length_filled))
        return false;
    if (end->length_filled < LENGTH_BYTES)
        return true;
    memcpy(&length, end->length, LENGTH_BYTES);
    length = ntohl(length);
    if (length < LENGTH_BYTES || length > LARGEST_MESSAGE)
        return false;
    end->partial = new_message(LENGTH_BYTES + (size_t)length);
    memcpy(end->partial->bytes, end->length, LENGTH_BYTES);
    end->partial->filled = LENGTH_BYTES;
    end->length_filled = 0;
    return true;
}

/* A message that this completes is due after `delay`. Returns false if the connection has ended. */
static bool receive(End *end, int64_t delay)
{
    if (!end->partial && !begin_message(end))
        return false;

    Message *message = end->partial;

    if (!message)
        return true;
    if (!read_some(end->fd, message->bytes, message->size, &message->filled))
        return false;
    if (message->filled < (sees_requests ? message->size : 1))
        return true;
    message->due = microseconds_now() + delay;
    *(end->first ? &end->last->next : &end->first) = message;
    end->last = message;
    end->partial = NULL;
    return true;
}

static void drop_first(End *end)
{
    Message *message = end->first;

    end->first = message->next;
    free(message);
}

static bool forward_first(End *from, const End *to)
{
    bool sent = send(to->fd, from->first->bytes, from->first->filled, MSG_NOSIGNAL) == (ssize_t)from->first->filled;

    drop_first(from);
    return sent;
}

/* Its API key, which follows the length, is 0. */
static bool is_produce(const Message *request)
{
    return sees_requests && request->bytes[LENGTH_BYTES] == 0 && request->bytes[LENGTH_BYTES + 1] == 0;
}

static void relay(End *client, End *broker)
{
    bool serving = false, producing = false;

    for (bool open = true; open;) {
        const Message *next = broker->first ? broker->first : serving ? NULL : client->first;
        int64_t wait = next ? next->due - microseconds_now() : 0;

        if (next && wait <= 0 && next == broker->first) {
            serving = false;
            open = forward_first(broker, client);
        } else if (next && wait <= 0) {
            serving = sees_requests;
            producing = is_produce(next);
            open = forward_first(client, broker);
        } else {
            struct pollfd ends[] = {{.fd = client->fd, .events = POLLIN}, {.fd = broker->fd, .events = POLLIN}};
            struct timespec timeout = {wait / 1000000, wait % 1000000 * 1000};

            ppoll(ends, 2, next ? &timeout : NULL, NULL);
            if (ends[0].revents && !receive(client, round_trip))
                open = false;
            if (ends[1].revents && !receive(broker, producing ? hold : 0))
                open = false;
        }
    }
}

static void close_end(End *end)
{
    while (end->first)
        drop_first(end);
    free(end->partial);
    close(end->fd);
}

static void count_connections(int change)
{
    pthread_mutex_lock(&count_lock);
    open_connections += change;
    if (open_connections > peak_connections)
        peak_connections = open_connections;
    pthread_mutex_unlock(&count_lock);
}

static void *serve_connection(void *fd)
{
    End client = {.fd = (int)(intptr_t)fd};
    End broker = {.fd = socket(AF_INET, SOCK_STREAM, 0)};
    struct sockaddr_in address = loopback(broker_port);
    int on = 1;

    count_connections(1);
    setsockopt(client.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(broker.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (connect(broker.fd, (struct sockaddr *)&address, sizeof address) == 0)
        relay(&client, &broker);
    count_connections(-1);
    close_end(&client);
    close_end(&broker);
    return NULL;
}

static void start_thread(void *(*work)(void *), intptr_t fd)
{
    pthread_t thread;

    if ((errno = pthread_create(&thread, NULL, work, (void *)fd)))
        fail("far: pthread_create");
    pthread_detach(thread);
}

static void *accept_connections(void *listener)
{
    for (;;) {
        int fd = accept((int)(intptr_t)listener, NULL, NULL);

        if (fd >= 0)
            start_thread(serve_connection, fd);
        else if (errno != ECONNABORTED)
            fail("far: accept");
    }
}

static void obey_input(void)
{
    char line[64];

    while (fgets(line, sizeof line, stdin)) {
        char *rest;

        round_trip = strtoll(line, &rest, 10);
        hold = strtoll(rest, NULL, 10);
        pthread_mutex_lock(&count_lock);
        printf("%d\n", peak_connections);
        peak_connections = open_connections;
        pthread_mutex_unlock(&count_lock);
        fflush(stdout);
    }
}

int main(int argc, char **argv)
{
    if (argc != 4 || (strcmp(argv[1], "kafka") != 0 && strcmp(argv[1], "tls") != 0)) {
        fputs("usage: far kafka|tls LISTEN_PORT BROKER_PORT\n", stderr);
        return 2;
    }
    sees_requests = strcmp(argv[1], "kafka") == 0;
    broker_port = (uint16_t)strtol(argv[3], NULL, 10);

    struct sockaddr_in address = loopback((uint16_t)strtol(argv[2], NULL, 10));
    int listener = socket(AF_INET, SOCK_STREAM, 0);

    if (bind(listener, (struct sockaddr *)&address, sizeof address) != 0 || listen(listener, SOMAXCONN) != 0)
        fail("far: listen");
    /* Otherwise every wait lasts 50 microseconds longer. Threads inherit it. */
    prctl(PR_SET_TIMERSLACK, 1000);
    start_thread(accept_connections, listener);
    obey_input();
    return 0;
}
