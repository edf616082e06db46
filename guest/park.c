#include "park.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bind.h"
#include "channel.h"
#include "jvm.h"
#include "link.h"
#include "quota.h"
#include "serve.h"
#include "size/processors.h"
#include "size/size.h"

#define MOST_PASSED 6
/* How long to wait for children that still have copies of the guest's descriptors. */
#define STARTING_PATIENCE_MS 5000

static int passed;
static bool is_untouchable;
static uint64_t asked_until_ms;

void park_init(int count) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    passed = count;
    if (syscall(SYS_capget, &header, sets)) die("read its capabilities");
    if (!(is_untouchable = sets[0].inheritable || sets[1].inheritable)) return;
    sets[0].inheritable = sets[1].inheritable = 0;
    if (syscall(SYS_capset, &header, sets)) die("keep its capability to itself");
}

bool park_soon(void) {
    if (is_untouchable) asked_until_ms = now_ms() + STARTING_PATIENCE_MS;
    return is_untouchable;
}

static bool is_starting_a_process(void) {
    for (struct channel *channel = channels; channel; channel = channel->next)
        if (channel->phase == STARTING) return true;
    return false;
}

/* A restored container has new cgroups, which count from nothing. */
static void start_counts_afresh(void) {
    processors_carry_over();
    for (struct user_group *user = user_groups; user; user = user->next)
        user->oom_kills_seen = user->refusals_seen = 0;
    for (struct channel *channel = channels; channel; channel = channel->next)
        channel->at_start = channel->lately = channel->latest = (struct pressure){now_ms(), 0, 0};
}

static void await_host(int door, char *hostname, size_t room) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(MOST_PASSED * sizeof(int))];
    } rights = {0};
    struct iovec text = {hostname, room};
    struct msghdr message = {
        .msg_iov = &text, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    while (recvmsg(door, &message, 0) < 0)
        if (errno != EINTR) die("wait while parked");
    int fds[MOST_PASSED];
    if (rights.header.cmsg_len != CMSG_LEN((size_t)passed * sizeof *fds)) die("unpark");
    memcpy(fds, CMSG_DATA(&rights.header), (size_t)passed * sizeof *fds);
    for (int i = 0; i < passed; i++)
        if (dup3(fds[i], LISTENER_FD + i, O_CLOEXEC) < 0 || close(fds[i])) die("unpark");
}

void park_if_asked(void) {
    if (!asked_until_ms || (is_starting_a_process() && now_ms() < asked_until_ms)) return;
    asked_until_ms = 0;
    int door[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, door)) {
        link_disconnect();
        return;
    }
    jvms_drop_watches();
    /* /dev/null keeps the numbers of the others from being taken. */
    for (int i = 0; i < passed; i++)
        if (dup2(i ? STDIN_FILENO : door[1], LISTENER_FD + i) < 0) die("park");
    close(door[1]);
    prctl(PR_SET_DUMPABLE, 1L, 0L, 0L, 0L);
    link_disconnect();

    char hostname[HOST_NAME_MAX + 1] = "";
    await_host(door[0], hostname, sizeof hostname - 1);
    if (prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L) || close(door[0])) die("hide from the sandbox");
    link_init(LISTENER_FD);
    if (*hostname) {
        bind_rename(hostname);
        start_counts_afresh();
    }
    size_refresh();
}
