/* The steps that build the container's tree of mounts, and then leave the host's. */
#include <errno.h>
#include <fcntl.h>
#include <linux/mount.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "steps.h"

#define MNT_DETACH 2

bool mount_filesystem(char **kind_path_flags_options) {
    char **at = kind_path_flags_options;
    return !syscall(SYS_mount, at[0], at[1], at[0], strtoul(at[2], NULL, 10), at[3]);
}

bool bind_mount(char **source_path) {
    return !syscall(SYS_mount, source_path[0], source_path[1], NULL, MS_BIND, NULL);
}

/* Takes along the mounts below the source. */
bool bind_tree(char **source_path) {
    return !syscall(SYS_mount, source_path[0], source_path[1], NULL, MS_BIND | MS_REC, NULL);
}

/* Makes the mount point too. A user namespace cannot make a device, but may bind the host's. */
bool bind_file(char **source_path) {
    return make_file(source_path + 1) && bind_mount(source_path);
}

/* Works on a mount. Unlike a remount, it keeps the other flags. */
bool make_read_only(char **path) {
    struct mount_attr change = {.attr_set = MOUNT_ATTR_RDONLY};
    return !syscall(SYS_mount_setattr, AT_FDCWD, *path, 0, &change, sizeof change);
}

/* Covers a file with /dev/null, or a directory with a blank one. A kernel may lack either. */
bool mask(char **path_blank) {
    char *path = path_blank[0];
    struct stat found;
    if (stat(path, &found)) return errno == ENOENT;
    if (!S_ISDIR(found.st_mode)) return bind_mount((char *[]){(char[]){"/dev/null"}, path});
    return bind_mount((char *[]){path_blank[1], path}) && make_read_only(&path);
}

/* Makes the working directory the root. The old root lands on top of it, and is detached. */
bool pivot(char **none) {
    return !syscall(SYS_pivot_root, ".", ".") && !syscall(SYS_umount2, ".", MNT_DETACH) &&
           !chdir("/");
}
