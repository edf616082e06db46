/* After a command's process has exited, this decides whether what it left still owes it output.
 *
 * A helper such as tee holds the command's pipes just as a daemon does. What tells them apart is
 * that a helper reads a pipe, and has input left or has reached its end. Each kind of holder gets
 * some patience, which is not used up while it waits for a processor, a disk or a slow reader.
 *
 * A filter that has read everything looks just like a daemon that inherited its launcher's stdin.
 * So the pipes are also watched while the command runs, and what is learned of each is kept.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "spawn.h"

/* The kinds of process that can hold a command's output open, from least to most waited for. */
enum holder {
    DAEMON,
    BACKGROUND_FILTER, /* started with & or in a session of its own, so more likely a job */
    SPENT_FILTER,  /* its input was only ever seen used up, and seems to have been a launcher's */
    SHARED_FILTER, /* it has the command's output to read, but a daemon can write more */
    FINAL_FILTER,  /* nobody can write more to it, so it is going to exit */
};

struct known_pipe {
    ino_t inode;
    pid_t reader;
    uint64_t seen_ms, unread;
    bool in_foreground, stays_in_foreground, had_input;
    bool seems_inherited;
    bool is_main_input; /* so its reader is still a filter once it has closed it */
    bool has_helper;    /* it carried the command's output, so its reader is no daemon */
};

/* What has been learned about one command's helpers. It is all zeroes when the command starts. */
struct settling {
    struct known_pipe pipes[32];
    uint64_t next_watch_ms;
    uint64_t silent_bytes; /* what is_settled gets as `bytes` if the command has printed nothing */
    uint64_t began_ms, looked_ms, next_look_ms;
    uint64_t first_bytes;
    uint64_t used_at_read_ms; /* used_ms when input was last read */
    enum holder strongest;    /* of all looks so far */
    uint64_t owed;            /* what filters have yet to read of the command's output */
    uint64_t used_ms, idle_ms, stalled_ms; /* in all; since the last progress; that by the clock */
    uint64_t cpu_ms, unread, bytes, fingerprint; /* at the last look */
};

/* While the command runs: notes who feeds whom, unless next_watch_ms has yet to come. */
void watch_pipes(struct settling *settling, uint64_t id, const struct child *child,
                 uint64_t started_ms);
/* Says whether the wait is over, looking at the processes unless next_look_ms has yet to come.
 * `bytes` grows with the output that has been read. */
bool is_settled(struct settling *settling, uint64_t id, const struct child *child, uint64_t bytes);
