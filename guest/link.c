#include "link.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bind.h"
#include "channel.h"
#include "loop.h"
#include "request.h"

/* Events join the queue only while it is shorter than this, one per channel in turn, so that a
 * flood on one channel delays the others little. */
#define QUEUE_BYTES (256u << 10)
/* An event this large is worth a system call of its own, which spares copying it to the queue. */
#define LARGE_EVENT_BYTES (16u << 10)
#define FIRST_READ_BYTES (8u << 10)

static int listener, host = -1;
static struct buffer incoming, outgoing;

void link_init(int fd) {
    listener = fd;
    if (fcntl(listener, F_SETFL, O_NONBLOCK)) die("use the listening socket");
}

void link_send(enum kind kind, uint64_t channel, uint64_t offset, const void *payload,
               size_t length) {
    if (host < 0) return;
    struct header header = {kind, (uint32_t)length, channel, offset};
    buffer_append(&outgoing, &header, sizeof header);
    buffer_append(&outgoing, payload, length);
}

void link_disconnect(void) {
    close_fd(&host);
    buffer_free(&incoming);
    buffer_free(&outgoing);
    for (struct channel *channel = channels, *next; channel; channel = next) {
        next = channel->next;
        channel->attached = false;
        if (!(channel->flags & SPAWN_DURABLE)) release_channel(channel);
    }
}

static void accept_host(void *unused) {
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) return;
    /* A process outside our pid namespace has no pid here. Any other is the sandbox's. */
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) || peer.pid) {
        close(fd);
        return;
    }
    link_disconnect();
    host = fd;
    setsockopt(host, SOL_SOCKET, SO_SNDBUF, &(int){OUTPUT_WINDOW}, sizeof(int));
    struct buffer ids = {0};
    for (struct channel *channel = channels; channel; channel = channel->next)
        buffer_append(&ids, &channel->id, sizeof channel->id);
    link_send(HELLO, 0, WIRE_VERSION, ids.data, ids.length);
    buffer_free(&ids);
}

/* Returns the header of the frame that has begun to arrive, or all zeroes. */
static struct header next_header(void) {
    struct header header = {0};
    if (incoming.length >= sizeof header) memcpy(&header, buffer_head(&incoming), sizeof header);
    return header;
}

/* Input is passed on as it comes. What is left of its frame stays behind as a frame of its own. */
static void shorten_input(struct header header, size_t taken) {
    header.offset += taken;
    header.length -= (uint32_t)taken;
    buffer_consume(&incoming, incoming.length);
    if (header.length) buffer_append(&incoming, &header, sizeof header);
}

static bool serve_requests(void) {
    while (incoming.length >= sizeof(struct header)) {
        struct header header = next_header();
        if (header.length > MAX_REQUEST_BYTES) return false;
        size_t arrived = MIN(header.length, incoming.length - sizeof header);
        if (arrived < header.length && header.kind != INPUT) break;
        struct cursor payload = {buffer_head(&incoming) + sizeof header, arrived};
        if (!serve_request(&header, payload)) return false;
        if (arrived < header.length) {
            shorten_input(header, arrived);
            break;
        }
        buffer_consume(&incoming, sizeof header + arrived);
    }
    return true;
}

/* Moves input straight from the socket to its channel. Returns false if none went that way. */
static bool splice_input(void) {
    struct header header = next_header();
    struct channel *channel = header.kind == INPUT ? channel_find(header.channel) : NULL;
    size_t moved = channel ? channel_splice_input(channel, header.offset, host, header.length) : 0;
    if (moved) shorten_input(header, moved);
    return moved;
}

static void receive(void *unused) {
    if (splice_input()) return;
    /* A frame that has begun is read to its end and no further, so that nothing has to be moved. */
    struct header header = next_header();
    size_t room =
        header.length ? sizeof header + header.length - incoming.length : FIRST_READ_BYTES;
    ssize_t length = read(host, buffer_reserve(&incoming, room), room);
    if (length < 0 && errno == EAGAIN) return;
    if (length > 0) incoming.length += (size_t)length;
    /* No server adopts a session that was never bound. */
    if (length <= 0 && !session_is_bound()) _exit(0);
    if (length <= 0 || !serve_requests()) link_disconnect();
    splice_input();
}

/* Writes what the socket takes. It ignores a broken connection, which `receive` notices. */
static size_t write_some(const char *data, size_t size) {
    ssize_t written = size ? write(host, data, size) : 0;
    return written < 0 ? 0 : (size_t)written;
}

static void flush(void) {
    buffer_consume(&outgoing, write_some(buffer_head(&outgoing), outgoing.length));
}

void link_answer(enum kind kind, int error) {
    link_send(kind, 0, (uint64_t)error, NULL, 0);
    flush();
}

/* Sends or queues what a channel has next. Returns true if it had anything. */
static bool queue_next(struct channel *channel) {
    if (!channel->attached) return false;
    if (channel->input_changed) {
        struct input_state state = {
            .received = channel->input_received,
            .consumed = channel->input_received - channel->input.length,
            .closed = channel->child.input < 0 || channel->input_ending,
        };
        link_send(INPUT_STATE, channel->id, 0, &state, sizeof state);
        channel->input_changed = false;
        return true;
    }
    size_t done = channel->sent - channel->acknowledged;
    if (done == channel->log.length) return false;
    const char *event = buffer_head(&channel->log) + done;
    struct header header;
    memcpy(&header, event, sizeof header);
    size_t size = sizeof header + header.length, written = 0;
    if (size >= LARGE_EVENT_BYTES) {
        flush();
        if (!outgoing.length) written = write_some(event, size);
    }
    buffer_append(&outgoing, event + written, size - written);
    channel->sent += size;
    return true;
}

/* Sends what it can to the host. Returns true if more is waiting. */
static bool transmit(void) {
    bool queued = true;
    while (queued && outgoing.length < QUEUE_BYTES) {
        queued = false;
        for (struct channel *channel = channels; channel; channel = channel->next)
            queued |= queue_next(channel);
    }
    flush();
    return queued || outgoing.length;
}

void link_watch(void) {
    if (host >= 0) loop_watch(host, transmit() ? POLLIN | POLLOUT : POLLIN, receive, NULL);
    loop_watch(listener, POLLIN, accept_host, NULL);
}

void link_trim(void) {
    buffer_trim(&incoming);
    buffer_trim(&outgoing);
}
