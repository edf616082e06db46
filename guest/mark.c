#include "mark.h"

#include <errno.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "util.h"

#define MARK (1ull << 62)

static bool lower_limit(pid_t thread) {
    struct rlimit locks;
    if (prlimit(thread, RLIMIT_LOCKS, NULL, &locks)) return false;
    locks = (struct rlimit){MIN(locks.rlim_cur, MARK), MIN(locks.rlim_max, MARK)};
    return !prlimit(thread, RLIMIT_LOCKS, &locks, NULL);
}

static bool mark(int calls, struct referral call) {
    char path[32];
    struct stat owner;
    snprintf(path, sizeof path, "/proc/%d", call.thread);
    if (stat(path, &owner)) return false;
    /* Without CAP_SYS_RESOURCE, a process's limits are only for those whose real ids are its. */
    bool marked = !setresgid(owner.st_gid, 0, 0) && !setresuid(owner.st_uid, 0, 0) &&
                  referral_waits(calls, call) && lower_limit(call.thread);
    if (setresuid(0, 0, 0) || setresgid(0, 0, 0)) die("become root again");
    return marked;
}

void mark_and_allow(int calls, struct referral call) {
    if (mark(calls, call))
        referral_allow(calls, call);
    else
        referral_answer(calls, call, EPERM);
}
