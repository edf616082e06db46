#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "loop.h"

/* Past this much unacknowledged output in all, each channel gets only the small window. */
#define OUTPUT_BUDGET (16u << 20)
#define SMALL_WINDOW (16u << 10)
#define DEFAULT_PIPE_BYTES (64 << 10)
#define SPARE_READ_BYTES (4u << 10)
/* With this much unacknowledged, the host is busy and a channel counts as a flood. */
#define FLOOD_BYTES (64u << 10)

struct channel *channels;
static size_t channel_count, logged_bytes;

struct channel *channel_find(uint64_t id) {
    struct channel *channel = channels;
    while (channel && channel->id != id) channel = channel->next;
    return channel;
}

struct channel *channel_open(uint64_t id) {
    if (!id || channel_find(id) || channel_count == MAX_CHANNELS) return NULL;
    struct channel *channel = allocate(sizeof *channel);
    channel->next = channels;
    channel->id = id;
    channel->child = NO_CHILD;
    channel->attached = true;
    channel_count++;
    return channels = channel;
}

void channel_free(struct channel *channel) {
    struct channel **link = &channels;
    while (*link != channel) link = &(*link)->next;
    *link = channel->next;
    channel_count--;
    logged_bytes -= channel->log.length;
    child_close(&channel->child);
    buffer_free(&channel->log);
    buffer_free(&channel->input);
    free(channel);
}

/* Makes room in the log for the next event, and returns where its payload goes. */
static char *reserve_event(struct channel *channel, size_t length) {
    return buffer_reserve(&channel->log, sizeof(struct header) + length) + sizeof(struct header);
}

static void commit_event(struct channel *channel, enum kind kind, size_t length) {
    uint64_t offset = channel->acknowledged + channel->log.length;
    struct header header = {kind, (uint32_t)length, channel->id, offset};
    memcpy(buffer_head(&channel->log) + channel->log.length, &header, sizeof header);
    channel->log.length += sizeof header + length;
    logged_bytes += sizeof header + length;
}

void channel_emit(struct channel *channel, enum kind kind, const void *payload, size_t length) {
    char *place = reserve_event(channel, length);
    if (length) memcpy(place, payload, length);
    commit_event(channel, kind, length);
    if (kind == STARTED) channel->phase = RUNNING;
    if (kind == FAILED || kind == EXITED || kind == ENDED) channel->phase = FINISHED;
}

void channel_fail(struct channel *channel, enum stage stage, int error) {
    channel_emit(channel, FAILED, &(struct failure){stage, (uint32_t)error},
                 sizeof(struct failure));
    channel_close_input(channel);
    child_close(&channel->child);
}

bool channel_acknowledge(struct channel *channel, uint64_t offset) {
    if (offset > channel->sent) return false;
    while (channel->acknowledged < offset) {
        struct header header;
        memcpy(&header, buffer_head(&channel->log), sizeof header);
        size_t size = sizeof header + header.length;
        if (channel->acknowledged + size > offset) return false;
        buffer_consume(&channel->log, size);
        channel->acknowledged += size;
        logged_bytes -= size;
    }
    return channel->acknowledged == offset;
}

void channel_close_input(struct channel *channel) {
    if (channel->child.input < 0) return;
    if (channel->port) shutdown(channel->child.input, SHUT_WR);
    close_fd(&channel->child.input);
    buffer_free(&channel->input);
    channel->input_changed = true;
}

/* Pipe memory is an allowance per host uid, so only a pipe that was filled gets more. */
static void widen_if_busy(int fd, size_t moved) {
    if (moved >= DEFAULT_PIPE_BYTES) fcntl(fd, F_SETPIPE_SZ, MAX_EVENT_BYTES);
}

static void write_input(void *subject) {
    struct channel *channel = subject;
    int fd = channel->child.input;
    if (fd < 0 || channel->phase == STARTING) return;
    if (channel->input.length) {
        ssize_t written = write(fd, buffer_head(&channel->input), channel->input.length);
        if (written < 0) {
            if (errno != EAGAIN) channel_close_input(channel);
            return;
        }
        widen_if_busy(fd, (size_t)written);
        buffer_consume(&channel->input, (size_t)written);
        channel->input_changed = true;
    }
    if (channel->input_ending && !channel->input.length) {
        /* A terminal has no end but Ctrl-D: one to finish a partial line, one to be the end. */
        if (channel->flags & SPAWN_PTY && !write_all(fd, "\4\4", 2) && errno == EAGAIN) return;
        channel_close_input(channel);
    }
}

bool channel_take_input(struct channel *channel, uint64_t offset, struct cursor data) {
    channel->input_changed = true;
    if (channel->child.input < 0 || channel->input_ending) return true;
    if (offset != channel->input_received || channel->input.length + data.left > INPUT_WINDOW)
        return false;
    channel->input_received += data.left;
    /* Only what cannot be written at once is kept. A failure shows again in write_input. */
    bool is_next = channel->phase != STARTING && !channel->input.length && data.left;
    ssize_t written = is_next ? write(channel->child.input, data.at, data.left) : 0;
    if (written < 0) written = 0;
    widen_if_busy(channel->child.input, (size_t)written);
    buffer_append(&channel->input, data.at + written, data.left - (size_t)written);
    return true;
}

/* The pages stay charged to the server, so a process that could open the pipe could keep them,
 * outside the sandbox's limit. Hence this is only for applets, and only where they are hidden. */
size_t channel_splice_input(struct channel *channel, uint64_t offset, int fd, size_t most) {
    bool is_next = channel->phase == RUNNING && !channel->input.length && !channel->input_ending &&
                   offset == channel->input_received;
    if (!is_next || !(channel->flags & SPAWN_APPLET) || !applets_are_hidden) return 0;
    ssize_t moved = splice(fd, NULL, channel->child.input, NULL, most, SPLICE_F_NONBLOCK);
    if (moved <= 0) return 0;
    widen_if_busy(channel->child.input, (size_t)moved);
    channel->input_received += (size_t)moved;
    channel->input_changed = true;
    return (size_t)moved;
}

void channel_end_input(struct channel *channel) {
    channel->input_ending = channel->input_changed = true;
    write_input(channel);
}

static size_t output_room(const struct channel *channel) {
    size_t window = logged_bytes < OUTPUT_BUDGET ? OUTPUT_WINDOW : SMALL_WINDOW;
    return channel->log.length < window ? MIN(window - channel->log.length, MAX_EVENT_BYTES) : 0;
}

bool channel_read_output(struct channel *channel, int stream) {
    int *fd = &channel->child.output[stream];
    bool draining = channel->phase == DRAINING;
    if (*fd < 0 || (draining && !channel->drain_left[stream])) return false;
    for (size_t room; (room = output_room(channel));) {
        if (draining) room = MIN(room, channel->drain_left[stream]);
        /* So that a quiet channel's log stays small. A terminal may have more than it says. */
        int waiting = 0;
        ioctl(*fd, FIONREAD, &waiting);
        room = MIN(room, (size_t)waiting + SPARE_READ_BYTES);
        ssize_t length = read(*fd, reserve_event(channel, room), room);
        if (length <= 0) {
            if (!length || errno != EAGAIN) close_fd(fd);
            return false;
        }
        commit_event(channel, stream ? STDERR : STDOUT, (size_t)length);
        if (!draining) {
            widen_if_busy(*fd, (size_t)length);
            channel->was_emptied = (size_t)length < room;
            break;
        }
        if (!(channel->drain_left[stream] -= (size_t)length)) return false;
    }
    return true;
}

static void read_stdout(void *channel) {
    channel_read_output(channel, 0);
}

static void read_stderr(void *channel) {
    channel_read_output(channel, 1);
}

/* Drops a service's output, for which there is no room until a host comes back. */
static void drop_output(void *subject) {
    static const char notice[] = "\npinfold: Output was lost while the server was down.\n";
    static char chunk[16 << 10];
    struct channel *channel = subject;
    for (int stream = 0; stream < 2; stream++) {
        int *fd = &channel->child.output[stream];
        if (*fd < 0) continue;
        ssize_t length = read(*fd, chunk, sizeof chunk);
        if (!length || (length < 0 && errno != EAGAIN)) close_fd(fd);
        if (length <= 0 || channel->is_dropping) continue;
        channel_emit(channel, STDERR, notice, sizeof notice - 1);
        channel->is_dropping = true;
    }
}

/* An event costs the host about the same whatever its size, so a flood of small writes is not read
 * one by one. A terminal holds too little to gather any, and a connection has its own buffering. */
static bool is_gathering(const struct channel *channel) {
    return channel->phase == RUNNING && !channel->port && !(channel->flags & SPAWN_PTY) &&
           channel->log.length >= FLOOD_BYTES && channel->was_emptied;
}

void channel_watch(struct channel *channel) {
    if (channel->phase != STARTING && (channel->input.length || channel->input_ending))
        loop_watch(channel->child.input, POLLOUT, write_input, channel);
    enum phase phase = channel->phase;
    bool reads = phase == RUNNING || phase == SETTLING || phase == LINGERING;
    if (is_gathering(channel)) {
        loop_wait_only_a_moment();
    } else if (reads && output_room(channel)) {
        channel->is_dropping = false;
        loop_watch(channel->child.output[0], POLLIN, read_stdout, channel);
        loop_watch(channel->child.output[1], POLLIN, read_stderr, channel);
    } else if (reads && channel->flags & SPAWN_SERVICE && !channel->attached) {
        for (int stream = 0; stream < 2; stream++)
            loop_watch(channel->child.output[stream], POLLIN, drop_output, channel);
    }
    channel->was_emptied = false;
}
