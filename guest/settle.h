/* After a command's process has exited: whether what it left behind still owes it output.
 *
 * A helper such as tee holds the command's pipes just as a daemon does. What tells them apart is
 * that a helper reads a pipe, and has input left or has reached its end. Each kind of holder gets
 * some patience, which is not used up while it waits for a processor, a disk or a slow reader.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "spawn.h"

/* In order of their claim to be waited for. */
enum holder {
    DAEMON,
    BACKGROUND_FILTER, /* started with & or in a session of its own, so more likely a job */
    SHARED_FILTER,     /* it has the command's output to read, but a daemon can write more */
    FINAL_FILTER,      /* nobody can write more to it, so it is going to exit */
};

/* All zeroes before the first look. */
struct settling {
    uint64_t began_ms, looked_ms, next_look_ms;
    uint64_t first_bytes;
    enum holder strongest; /* of all looks so far */
    uint64_t owed;         /* what filters have yet to read of the command's output */
    uint64_t used_ms, idle_ms,
        stalled_ms;                       /* in all; since input was last read; that by the clock */
    uint64_t cpu_ms, unread, fingerprint; /* at the last look */
};

/* Looks, unless next_look_ms has yet to come. `bytes` grows with the output that has been read. */
bool is_settled(struct settling *settling, uint64_t id, const struct child *child, uint64_t bytes);
