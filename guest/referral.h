/* The system calls that a container's seccomp filter refers to the guest.
 *
 * `calls` is the filter's listener. The guest is under that filter too, so it must never make such
 * a call itself. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct referral {
    uint64_t id;
    pid_t thread;
    int number;
    uint64_t argument; /* the first */
};

/* Takes a call, once `calls` is readable. Returns false if the caller has left meanwhile. */
bool referral_take(int calls, struct referral *call);
/* Says whether the caller still waits, and so whether its pid is still its own. */
bool referral_waits(int calls, struct referral call);
/* Has the call fail with `error`, or return 0 if that is 0. */
void referral_answer(int calls, struct referral call, int error);
/* Leaves the call to the kernel. */
void referral_allow(int calls, struct referral call);
