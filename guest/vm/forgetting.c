/* virtiofsd holds a descriptor for each file that this kernel remembers, and the kernel forgets
 * only when it is short of memory. A walk through a large drive would use up the descriptors first.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../util.h"
#include "vm.h"

#define LOOK_EVERY_US 50000

static unsigned long remembered(int counter) {
    char text[32] = {0};
    return pread(counter, text, sizeof text - 1, 0) > 0 ? strtoul(text, NULL, 10) : 0;
}

/* A remount drops every name of that filesystem that is not in use, and no other's. */
static void forget(void) {
    char path[32];
    for (unsigned drive = 0;; drive++) {
        snprintf(path, sizeof path, "/drive%u", drive);
        if (mount(NULL, path, NULL, MS_REMOUNT | MS_NODEV, NULL)) return;
    }
}

bool start_forgetting(unsigned most_files) {
    int counter = open("/sys/kernel/slab/fuse_inode/objects", O_RDONLY | O_CLOEXEC);
    if (counter < 0) return false;
    pid_t child = fork();
    if (child) {
        close(counter);
        return child > 0;
    }
    write_text(AT_FDCWD, "/proc/self/oom_score_adj", "-1000");
    setpriority(PRIO_PROCESS, 0, -20);
    for (;; usleep(LOOK_EVERY_US))
        if (remembered(counter) > most_files) forget();
}
