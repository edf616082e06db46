/* The last steps, which take the first process's powers away and make it the guest. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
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

/* Reads the seccomp filter, and gives it a new cookie. `run_guest` puts it in force. */
bool load_filter(char **path) {
    int fd = open(*path, O_RDONLY);
    ssize_t size = fd < 0 ? -1 : read(fd, instructions, sizeof instructions);
    if (size < 0 || close(fd) || getrandom(&cookie, sizeof cookie, 0) != sizeof cookie)
        return false;
    filter.len = (unsigned short)((size_t)size / sizeof *instructions);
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
bool run_guest(char **path_cgroups) {
    char variable[48];
    snprintf(variable, sizeof variable, "PINFOLD_COOKIE=%" PRIu64, cookie);
    if (close_all_others() && !syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter))
        execle(path_cgroups[0], path_cgroups[0], "serve", path_cgroups[1], NULL,
               (char *[]){variable, NULL});
    return false;
}
