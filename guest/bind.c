#include "bind.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/capability.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "wire.h"

static bool bound;
static uint64_t cookie;

bool session_is_bound(void) {
    return bound;
}

uint64_t session_cookie(void) {
    return cookie;
}

/* Files in /dev/shm count as memory but belong to no process, so no kill would free a full one. */
static bool size_shared_memory(uint64_t shm_bytes) {
    char options[32];
    snprintf(options, sizeof options, "size=%" PRIu64, shm_bytes);
    long flags = MS_REMOUNT | MS_NOSUID | MS_NODEV;
    return !syscall(SYS_mount, "shm", "/dev/shm", "tmpfs", flags, options, cookie);
}

static bool drop_capabilities(uint64_t dropped) {
    /* Drop them from the bounding set too, or executing anything as root would bring them back. */
    for (unsigned long number = 0; number < 64; number++)
        if (dropped >> number & 1 && prctl(PR_CAPBSET_DROP, number, 0L, 0L, 0L)) return false;

    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2] = {0};
    if (syscall(SYS_capget, &header, sets)) return false;
    for (int half = 0; half < 2; half++) {
        uint32_t kept = ~(uint32_t)(dropped >> 32 * half);
        sets[half].effective &= kept;
        sets[half].permitted &= kept;
        sets[half].inheritable = 0;
    }
    return !syscall(SYS_capset, &header, sets);
}

int bind_session(struct cursor payload) {
    if (bound) return EALREADY;
    struct bind_request request;
    const char *hostname;
    if (!take(&payload, &request, sizeof request) || !(hostname = take_string(&payload)))
        return EINVAL;
    cookie = request.cookie;
    if (sethostname(hostname, strlen(hostname))) return errno;
    if (request.shm_bytes && !size_shared_memory(request.shm_bytes)) return errno;
    while (payload.left) {
        const char *path = take_string(&payload), *value = take_string(&payload);
        if (!path || !value) return EINVAL;
        if (!write_text(AT_FDCWD, path, value)) return errno;
    }
    if (!drop_capabilities(request.dropped_capabilities)) return errno;
    bound = true;
    return 0;
}
