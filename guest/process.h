/* What /proc tells of a process of the sandbox. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define MAX_INPUTS 4

/* A pipe that a process reads, or a socket that is its stdin. A socket cannot be measured. */
struct input {
    ino_t inode;
    uint64_t unread;
    bool is_last; /* nobody can write more to it */
    bool is_fifo; /* it has a name */
    bool is_socket;
    bool is_older; /* it was there well before the process, so it was made for another */
};

struct process {
    pid_t pid, parent, group, session;
    char state; /* of its first thread, as ps shows it */
    bool on_terminal;
    bool is_subshell;
    bool catches_child_signal; /* as every shell does */
    bool active;               /* a thread runs, or waits for a processor or a disk */
    uint64_t started;          /* in clock ticks since the boot */
    uint64_t cpu_ms;           /* its own, and that of the children that it has reaped */
    uint64_t ignored, handled; /* sets of signals. One that is blocked counts as handled */

    /* A process that hides its descriptors seems to have no pipes. */
    ino_t pipes[3]; /* what stdin, stdout and stderr are, where they are pipes; or 0 */
    struct input inputs[MAX_INPUTS]; /* stdin first. Those without an inode are unused */
};

/* Reads what /proc has on a process. Returns false if it has ended. */
bool process_read(pid_t pid, struct process *process);
/* Opens a process's memory for writing. Returns -1 if it has ended, or hides its memory. */
int process_open_memory(pid_t pid);
/* Counts the threads that are active, in every process but the first. */
unsigned count_active_threads(void);
bool process_handles(const struct process *process, int signal);
bool process_ignores(const struct process *process, int signal);
