/* Answers sysinfo(2), from which C libraries take the size of memory.
 *
 * `calls` is the seccomp filter's listener. The guest is under that filter too, so it must never
 * make the call itself. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct sysinfo_call {
    uint64_t id;
    pid_t thread;
    off_t address;
};

/* Takes a call, once `calls` is readable. Returns false if the caller has left meanwhile. */
bool sysinfo_take(int calls, struct sysinfo_call *call);
/* Answers with the figures of the last refresh. */
void sysinfo_answer(int calls, struct sysinfo_call call);
