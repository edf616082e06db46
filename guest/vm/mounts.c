#include "mounts.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <linux/openat2.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WITH_SUBMOUNTS 0x8000

int copy_mount(const char *path) {
    return (int)syscall(SYS_open_tree, AT_FDCWD, path,
                        OPEN_TREE_CLONE | O_CLOEXEC | WITH_SUBMOUNTS);
}

bool make_read_only(int tree) {
    struct mount_attr change = {.attr_set = MOUNT_ATTR_RDONLY};
    return !syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH, &change, sizeof change);
}

bool place_mount(int tree, const char *path, bool follow_symlinks) {
    struct open_how how = {O_PATH | O_DIRECTORY, 0, follow_symlinks ? 0 : RESOLVE_NO_SYMLINKS};
    int target = (int)syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
    if (target < 0) return false;
    long flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH;
    bool placed = !syscall(SYS_move_mount, tree, "", target, "", flags);
    close(target);
    return placed;
}
