/* A channel's bytes: its log of events going out, and its input coming in. What is behind it is in
 * command.c or dial.c. */
#pragma once
#include "settle.h"
#include "spawn.h"
#include "util.h"
#include "wire.h"

enum phase {
    STARTING,
    RUNNING,
    SETTLING,  /* the process has exited, and its helpers may still owe output */
    DRAINING,  /* what was written until then is still being read */
    LINGERING, /* the exit is in the log, and daemons hold the output */
    FINISHED,  /* the last event is in the log */
};

/* How often the sandbox had hit its limits by some moment. */
struct pressure {
    uint64_t at_ms, oom_kills, refused_forks;
};

struct channel {
    struct channel *next;
    uint64_t id;
    uint32_t flags; /* enum spawn_flag */
    enum phase phase;
    struct child child;

    struct buffer log; /* the events from `acknowledged` on */
    uint64_t acknowledged, sent;
    bool attached;        /* the host on this connection wants the log */
    size_t drain_left[2]; /* while DRAINING, how much more each output may yield */
    bool was_emptied;     /* the last turn of the loop read all the output that there was */
    bool is_dropping;     /* a service's output is being dropped, and its log says so */

    struct buffer input;
    uint64_t input_received;
    bool input_ending, input_changed;

    /* Commands only. */
    uint64_t user, started_ms, deadline_ms;
    struct pressure at_start, lately, latest; /* `lately` is one to two seconds old */
    struct exit_status exit;
    bool reaped, out_of_time;
    struct settling settling;

    /* Connections only. */
    uint16_t port;
    bool over_ipv6;
};

extern struct channel *channels;

/* Opens a channel. Returns NULL if the id is 0 or taken, or there are too many. */
struct channel *channel_open(uint64_t id);
struct channel *channel_find(uint64_t id);
void channel_free(struct channel *channel);

void channel_emit(struct channel *channel, enum kind kind, const void *payload, size_t length);
void channel_fail(struct channel *channel, enum stage stage, int error);
/* Drops the log before `offset`. Returns false if no event that was sent starts there. */
bool channel_acknowledge(struct channel *channel, uint64_t offset);

/* Accepts bytes for stdin. Returns false if they are out of place or past the window. */
bool channel_take_input(struct channel *channel, uint64_t offset, struct cursor data);
/* Moves up to `most` bytes for stdin from `fd` without a copy, and returns how many. That is 0 if
 * they have to go through channel_take_input. */
size_t channel_splice_input(struct channel *channel, uint64_t offset, int fd, size_t most);
void channel_end_input(struct channel *channel);
void channel_close_input(struct channel *channel);

/* Reads output into the log if the window has room. False once nothing more is there to read. */
bool channel_read_output(struct channel *channel, int stream);
/* Adds its input and, unless it is draining, its output to the loop. */
void channel_watch(struct channel *channel);
