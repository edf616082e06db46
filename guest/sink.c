#include "sink.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "loop.h"
#include "util.h"

static int sinks[2048];
static size_t sink_count;

static void discard(void *subject) {
    static char chunk[64 << 10];
    int *fd = subject;
    ssize_t length = read(*fd, chunk, sizeof chunk);
    if (!length || (length < 0 && errno != EAGAIN)) close_fd(fd);
}

void sink_adopt(int *fd) {
    if (*fd >= 0) discard(fd);
    if (*fd >= 0 && sink_count < COUNT(sinks)) {
        sinks[sink_count++] = *fd;
        *fd = -1;
    }
    close_fd(fd);
}

void sinks_watch(void) {
    size_t kept = 0;
    for (size_t i = 0; i < sink_count; i++) {
        if (sinks[i] < 0) continue;
        sinks[kept] = sinks[i];
        loop_watch(sinks[kept], POLLIN, discard, &sinks[kept]);
        kept++;
    }
    sink_count = kept;
}
