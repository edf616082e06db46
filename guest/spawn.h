/* Starting a process. */
#pragma once
#include <sys/types.h>

#include "util.h"
#include "wire.h"

/* The guest's ends, all non-blocking; -1 where there is none. */
struct child {
    pid_t pid;
    int input, output[2];
    int status;   /* yields a struct failure, or nothing once the program runs */
    int terminal; /* the child's side of its PTY: held open, so that the other never hangs up */
};

/* `strings` is what follows the request. False leaves the cause in errno, and nothing open. */
bool spawn(uint64_t id, const struct spawn_request *request, struct cursor strings,
           struct child *child);
void child_close(struct child *child);
