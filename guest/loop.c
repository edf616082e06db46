#include "loop.h"

#include <errno.h>
#include <poll.h>
#include <time.h>

#include "util.h"

#define MOMENT_NS 100000

struct watch {
    handler *on_ready;
    void *subject;
};

static struct buffer descriptors, watches;
static bool hurries;

void loop_watch(int fd, short events, handler *on_ready, void *subject) {
    if (fd < 0) return;
    buffer_append(&descriptors, &(struct pollfd){.fd = fd, .events = events},
                  sizeof(struct pollfd));
    buffer_append(&watches, &(struct watch){on_ready, subject}, sizeof(struct watch));
}

void loop_wait_only_a_moment(void) {
    hurries = true;
}

void loop_turn(int timeout_ms) {
    struct pollfd *polled = (void *)descriptors.data;
    struct watch *watch = (void *)watches.data;
    size_t count = watches.length / sizeof *watch;
    int ready = hurries && timeout_ms ? ppoll(polled, count, &(struct timespec){0, MOMENT_NS}, NULL)
                                      : poll(polled, count, timeout_ms);
    if (ready < 0 && errno != EINTR) die("poll");
    hurries = false;
    for (size_t i = 0; i < count; i++)
        if (polled[i].revents) watch[i].on_ready(watch[i].subject);
    descriptors.length = watches.length = 0;
}
