#include "stop.h"

#include <errno.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link.h"
#include "terminate.h"

static pid_t terminator;
static bool host_waits;

/* Every process descends from the first, so the sandbox is empty once that has no child. */
bool sandbox_is_empty(void) {
    siginfo_t unused;
    return waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT | __WALL) && errno == ECHILD;
}

bool stop_is_under_way(void) {
    return terminator > 0;
}

void stop_begin(uint64_t grace_ms) {
    host_waits = true;
    /* Not in a command's cgroup, so that it starts in a sandbox that is at its limits. */
    if (stop_is_under_way() || sandbox_is_empty() || (terminator = fork())) return;
    syscall(SYS_close_range, 3, ~0u, 0);
    terminate_all(grace_ms);
    _exit(0);
}

void stop_note_reaped(pid_t pid) {
    if (pid == terminator) terminator = 0;
}

void stop_advance(void) {
    if (!host_waits || !sandbox_is_empty()) return;
    host_waits = false;
    link_send(TERMINATED, 0, 0, NULL, 0);
}
