/* The steps that have the first process of a container that is being restored make a system call.
 *
 * It still runs criu's code then, and has no child, so every restored process inherits the effect.
 * The process's next call is replaced, and then made again. A failure kills the process. */
#include <elf.h>
#include <errno.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include "steps.h"

/* The filter is put this far below the top of the stack, where nothing is in use. */
#define SCRATCH_BYTES 2048

typedef struct user_regs_struct registers;

#if defined(__x86_64__)
#define STACK(of) (of).rsp
#define RESULT(of) (of).rax

static void aim(registers *at, long number, const uint64_t arguments[3]) {
    at->rip -= 2;
    at->rax = (uint64_t)number;
    at->rdi = arguments[0];
    at->rsi = arguments[1];
    at->rdx = arguments[2];
}

static void aim_as_before(registers *at) {
    aim(at, (long)at->orig_rax, (uint64_t[]){at->rdi, at->rsi, at->rdx});
}
#else
#define STACK(of) (of).sp
#define RESULT(of) (of).regs[0]

static void aim(registers *at, long number, const uint64_t arguments[3]) {
    at->pc -= 4;
    at->regs[8] = (uint64_t)number;
    for (int i = 0; i < 3; i++) at->regs[i] = arguments[i];
}

static void aim_as_before(registers *at) {
    at->pc -= 4;
}
#endif

static pid_t traced;
/* As they were when the process entered its own call. */
static registers own;

static bool exchange(int request, long set, void *data, size_t size) {
    return !ptrace(request, traced, set, &(struct iovec){data, size});
}

static bool await_stop(int *signal) {
    int status;
    if (waitpid(traced, &status, __WALL) < 0) return false;
    *signal = WSTOPSIG(status);
    errno = ESRCH;
    return WIFSTOPPED(status);
}

/* Runs the process until it enters or leaves a call, passing on any signal that it gets. */
static bool advance(void) {
    for (int signal = 0; signal != (SIGTRAP | 0x80);)
        if (ptrace(PTRACE_SYSCALL, traced, 0L, (long)signal) || !await_stop(&signal)) return false;
    return true;
}

/* Has the process enter a call, and leave it with nothing done. */
static bool stop_after_a_call(void) {
    int signal;
    if (ptrace(PTRACE_SEIZE, traced, 0L, (long)(PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL)) ||
        ptrace(PTRACE_INTERRUPT, traced, 0L, 0L) || !await_stop(&signal) || !advance() ||
        !exchange(PTRACE_GETREGSET, NT_PRSTATUS, &own, sizeof own))
        return false;
#if defined(__x86_64__)
    registers skipping = own;
    skipping.orig_rax = UINT64_MAX;
    return exchange(PTRACE_SETREGSET, NT_PRSTATUS, &skipping, sizeof skipping) && advance();
#else
    return exchange(PTRACE_SETREGSET, NT_ARM_SYSTEM_CALL, &(int){-1}, sizeof(int)) && advance();
#endif
}

/* Has the process make a call. Returns its result, or -1 with the cause in errno. */
static long call(long number, uint64_t first, uint64_t second, uint64_t third) {
    registers now = own;
    aim(&now, number, (uint64_t[]){first, second, third});
    if (!exchange(PTRACE_SETREGSET, NT_PRSTATUS, &now, sizeof now) || !advance() || !advance() ||
        !exchange(PTRACE_GETREGSET, NT_PRSTATUS, &now, sizeof now))
        return -1;
    long result = (long)RESULT(now);
    errno = (int)-result;
    return result < 0 ? -1 : result;
}

/* Returns the number that the listener has in the process. */
static long install_filter(void) {
    uint64_t place = (STACK(own) - SCRATCH_BYTES) & ~UINT64_C(15);
    struct sock_fprog theirs = {referrals.len, (void *)(place + sizeof theirs)};
    struct iovec parts[] = {{&theirs, sizeof theirs},
                            {referrals.filter, referrals.len * sizeof *referrals.filter}};
    struct iovec whole = {(void *)place, parts[0].iov_len + parts[1].iov_len};
    if (process_vm_writev(traced, parts, COUNT(parts), &whole, 1, 0) < 0) return -1;
    uint64_t listens = SECCOMP_FILTER_FLAG_NEW_LISTENER;
    uint64_t newest = listens | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    long listener = call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, newest, place);
    if (listener >= 0 || errno != EINVAL) return listener;
    return call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, listens, place);
}

static bool send_to_server(int fd) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof fd)];
    } rights = {.header = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET}};
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
    struct iovec byte = {(char[]){0}, 1};
    struct msghdr message = {
        .msg_iov = &byte, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    return sendmsg(STDIN_FILENO, &message, 0) == 1;
}

static bool let_go(void) {
    aim_as_before(&own);
    return exchange(PTRACE_SETREGSET, NT_PRSTATUS, &own, sizeof own) &&
           !ptrace(PTRACE_DETACH, traced, 0L, 0L);
}

bool unshare_cgroups_of(char **pid) {
    traced = atoi(*pid);
    return stop_after_a_call() && !call(SYS_unshare, CLONE_NEWCGROUP, 0, 0) && let_go();
}

/* criu cannot restore a filter's listener, and cannot work under a filter itself. The listener goes
 * to the socket that is standard input. */
bool refer_calls_of(char **pid) {
    int process = (int)syscall(SYS_pidfd_open, traced = atoi(*pid), 0);
    long theirs = process >= 0 && stop_after_a_call() ? install_filter() : -1;
    long ours = theirs < 0 ? -1 : syscall(SYS_pidfd_getfd, process, theirs, 0);
    return ours >= 0 && !call(SYS_close, (uint64_t)theirs, 0, 0) && send_to_server((int)ours) &&
           let_go();
}
