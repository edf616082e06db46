/* The last steps, which take the first process's powers away and make it the guest. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "steps.h"

/* The filter is compiled once, with this in place of each container's cookie: see seccomp.py. */
#define PLACEHOLDER UINT64_C(0xC00C1E01C00C1E00)

static struct sock_filter instructions[BPF_MAXINSNS + 1];
static struct sock_fprog filter = {.filter = instructions};
static uint64_t cookie;
static struct sock_filter referring[64];
struct sock_fprog referrals = {.filter = referring};

bool set_limit(char **resource_soft_hard) {
    char **at = resource_soft_hard;
    struct rlimit limit = {strtoull(at[1], NULL, 10), strtoull(at[2], NULL, 10)};
    return !setrlimit(atoi(at[0]), &limit);
}

/* Narrows the bounding set, which is exactly what root has after an exec. */
bool keep_capabilities(char **bits) {
    uint64_t kept = strtoull(*bits, NULL, 10);
    for (unsigned long number = 0; number < 64; number++) {
        /* EINVAL says that this kernel has no such capability. */
        bool dropping = !(kept >> number & 1);
        if (dropping && prctl(PR_CAPBSET_DROP, number, 0L, 0L, 0L) && errno != EINVAL) return false;
    }
    return true;
}

/* Makes a capability inheritable, so that the guest has it although the bounding set does not. */
bool keep_for_guest(char **capability) {
    unsigned number = (unsigned)atoi(*capability) % 64;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    if (syscall(SYS_capget, &header, sets)) return false;
    sets[number / 32].inheritable |= 1u << number % 32;
    return !syscall(SYS_capset, &header, sets);
}

static bool read_filter(const char *path, struct sock_fprog *into, size_t room) {
    int fd = open(path, O_RDONLY);
    ssize_t size = fd < 0 ? -1 : read(fd, into->filter, room);
    if (size < 0 || close(fd)) return false;
    into->len = (unsigned short)((size_t)size / sizeof *into->filter);
    errno = E2BIG;
    return (size_t)size < room;
}

bool load_referrals(char **path) {
    return read_filter(*path, &referrals, sizeof referring);
}

/* Reads the seccomp filter, and gives it a new cookie. `run_guest` puts it in force. */
bool load_filter(char **path) {
    if (!read_filter(*path, &filter, sizeof instructions) ||
        getrandom(&cookie, sizeof cookie, 0) != sizeof cookie)
        return false;
    unsigned replaced = 0;
    for (struct sock_filter *each = instructions; each < instructions + filter.len; each++) {
        for (unsigned half = 0; half < 2; half++) {
            if (each->k != (uint32_t)(PLACEHOLDER >> 32 * half)) continue;
            each->k = (uint32_t)(cookie >> 32 * half);
            replaced |= 1u << half;
            break;
        }
    }
    errno = EINVAL;
    return replaced == 3;
}

/* The filter needs no `no_new_privs`, which would break sudo, since CAP_SYS_ADMIN lasts until the
 * exec. Without `load_filter` it is empty, and the kernel refuses it. */
static long set_filter(const struct sock_fprog *which, unsigned long flags) {
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, which);
}

/* Puts a filter in force, and passes the listener on which the guest answers calls. */
static bool enforce_with_listener(const struct sock_fprog *which) {
    /* Since Linux 5.19, a caller can be kept from leaving while the guest writes its answer. */
    unsigned long listens = SECCOMP_FILTER_FLAG_NEW_LISTENER;
    long listener = set_filter(which, listens | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV);
    if (listener < 0 && errno == EINVAL) listener = set_filter(which, listens);
    if (listener >= 0) return pass(listener) && !fcntl((int)listener, F_SETFD, 0);
    if (errno != EBUSY) return false;
    /* A process has one listener at most, and the server runs under another's, as in LXD. So the
     * calls that the guest would have answered go to the kernel. */
    for (struct sock_filter *each = which->filter; each < which->filter + which->len; each++)
        if (each->code == (BPF_RET | BPF_K) && each->k == SECCOMP_RET_USER_NOTIF)
            each->k = SECCOMP_RET_ALLOW;
    return !set_filter(which, 0);
}

static bool enforce_filter(void) {
    if (!referrals.len) return enforce_with_listener(&filter);
    return enforce_with_listener(&referrals) && !set_filter(&filter, 0);
}

bool run_guest(char **path_cgroups) {
    char variable[48];
    snprintf(variable, sizeof variable, "PINFOLD_COOKIE=%" PRIu64, cookie);
    if (enforce_filter() && close_all_others())
        execle(path_cgroups[0], path_cgroups[0], "serve", path_cgroups[1], NULL,
               (char *[]){variable, NULL});
    return false;
}
