/* Starting a process. */
#pragma once
#include <sys/types.h>

#include "util.h"
#include "wire.h"

/* A started process, with the guest's ends of its pipes: all non-blocking, or -1 if absent. */
struct child {
    pid_t pid, session;
    /* When a terminal's session leader exits, Linux hangs up the processes in the foreground,
     * helpers that still have output among them. So an idle process, the keeper, leads the
     * session. This is 0 without a terminal. */
    pid_t keeper;
    bool pid_is_keepers; /* for now: the program's own comes first on `status` */
    ino_t input_pipe;
    int input, output[2];
    int status;   /* yields a struct failure, or nothing once the program runs */
    int terminal; /* the child's side of its PTY: held open, so that the other never hangs up */
};

#define NO_CHILD ((struct child){.input = -1, .output = {-1, -1}, .status = -1, .terminal = -1})

/* `strings` is what follows the request. False leaves the cause in errno, and nothing open. */
bool spawn(uint64_t id, const struct spawn_request *request, struct cursor strings,
           struct child *child);
/* Call it before reading `status` or comparing `pid`. False if the pid has yet to come. */
bool child_learn_pid(struct child *child);
/* Ends its terminal's session, if it has one. What has the terminal open can still write to it. */
void child_leave_terminal(struct child *child);
void child_close(struct child *child);
_Noreturn void keep_terminal(void);

/* Whether no process can trace an applet or open its descriptors. That holds in a container, whose
 * users cannot read the guest's program. */
extern bool applets_are_hidden;
