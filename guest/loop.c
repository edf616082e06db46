#include "loop.h"

#include <errno.h>
#include <poll.h>

#include "util.h"

struct watch {
    handler *on_ready;
    void *subject;
};

static struct buffer descriptors, watches;

void loop_watch(int fd, short events, handler *on_ready, void *subject) {
    if (fd < 0) return;
    buffer_append(&descriptors, &(struct pollfd){.fd = fd, .events = events},
                  sizeof(struct pollfd));
    buffer_append(&watches, &(struct watch){on_ready, subject}, sizeof(struct watch));
}

void loop_turn(int timeout_ms) {
    struct pollfd *polled = (void *)descriptors.data;
    struct watch *watch = (void *)watches.data;
    size_t count = watches.length / sizeof *watch;
    if (poll(polled, count, timeout_ms) < 0 && errno != EINTR) die("poll");
    for (size_t i = 0; i < count; i++)
        if (polled[i].revents) watch[i].on_ready(watch[i].subject);
    descriptors.length = watches.length = 0;
}
