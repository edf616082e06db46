/* What /proc tells of a process of the sandbox. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct process {
    pid_t pid, parent, session;
    char state; /* of its first thread, as ps shows it */
    bool on_terminal;
    bool active;               /* a thread runs, or waits for a processor or a disk */
    uint64_t started;          /* in clock ticks since the boot */
    uint64_t cpu_ms;           /* its own, and that of the children that it has reaped */
    uint64_t ignored, handled; /* sets of signals. One that is blocked counts as handled */

    /* A process that hides its descriptors seems to have no pipes. */
    ino_t pipes[3];     /* what stdin, stdout and stderr are, where they are pipes; or 0 */
    uint64_t unread;    /* the bytes that wait in pipes[0] */
    bool input_is_last; /* nobody can write more to pipes[0] */
    bool input_is_fifo; /* pipes[0] has a name */
};

/* False if it has ended. */
bool process_read(pid_t pid, struct process *process);
bool process_handles(const struct process *process, int signal);
bool process_ignores(const struct process *process, int signal);
