/* The steps that open what the guest inherits. It inherits nothing else. */
#include <errno.h>
#include <fcntl.h>
#include <linux/close_range.h>
#include <linux/mount.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "steps.h"

#define BACKLOG 16

static int next_passed = 3;

/* A new descriptor has the lowest free number, so any other means that a step has leaked one. */
bool pass(long fd) {
    if (fd < 0) return false;
    errno = EBADF;
    return fd == next_passed++;
}

/* The name is relative, since an address has 107 bytes and PINFOLD_HOME may be longer. */
bool pass_listener(char **name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", *name);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    return pass(fd) && !bind(fd, (struct sockaddr *)&address, sizeof address) &&
           !listen(fd, BACKLOG);
}

/* Passes a detached copy of a directory's mount, from which `..` leads nowhere. */
bool pass_tree(char **path) {
    return pass(syscall(SYS_open_tree, AT_FDCWD, *path, OPEN_TREE_CLONE));
}

/* Has every other descriptor close at the exec, and puts /dev/null in place of the first three. */
bool close_all_others(void) {
    int kept_report = fcntl(report, F_DUPFD, next_passed), null = open("/dev/null", O_RDWR);
    if (kept_report < 0 || null < 0) return false;
    report = kept_report;
    for (int fd = 0; fd < 3; fd++)
        if (dup2(null, fd) < 0) return false;
    return !syscall(SYS_close_range, next_passed, ~0u, CLOSE_RANGE_CLOEXEC);
}
