/* Keeps the sandbox's processes from running while the machine is saved, and until a restored one
 * has been made its own. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "../util.h"
#include "vm.h"

/* The open `cgroup.freeze` of each cgroup that was frozen here, and not by the sandbox itself. */
static struct buffer held;

/* Container engines make cgroups beside `work`. Nothing waits for a freeze to finish: from now on
 * no process returns to its program, and one that waits for the frozen disk would never finish. */
const char *hold_processes(void) {
    DIR *cgroups = opendir("/sys/fs/cgroup");
    if (!cgroups) return "list the cgroups";
    for (struct dirent *each; (each = readdir(cgroups));) {
        char path[PATH_MAX], state;
        if (each->d_type != DT_DIR) continue;
        snprintf(path, sizeof path, "%s/cgroup.freeze", each->d_name);
        int fd = openat(dirfd(cgroups), path, O_RDWR | O_CLOEXEC);
        if (read(fd, &state, 1) == 1 && state == '0' && write_all(fd, "1", 1))
            buffer_append(&held, &fd, sizeof fd);
        else
            close_fd(&fd);
    }
    closedir(cgroups);
    return NULL;
}

void release_processes(void) {
    struct cursor rest = {held.data, held.length};
    for (int fd; take(&rest, &fd, sizeof fd); close(fd)) write_all(fd, "0", 1);
    buffer_free(&held);
}
