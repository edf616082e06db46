/* Makes and removes the mounts of a RUN, and the points that they need. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../applet.h"
#include "build.h"

static void report(const char *path) {
    printf("%s%c", path, 0);
}

void make_mount_point(char **arguments) {
    char path[PATH_MAX];
    struct stat info;
    resolve(arguments[0], path);
    report(path);
    if (is_set(arguments[1])) return make_directories(path, (struct owner){0}, report);
    if (!lstat(path, &info)) {
        errno = EISDIR;
        if (S_ISDIR(info.st_mode)) fail_at(path);
        return;
    }
    make_directories(dirname(strdupa(path)), (struct owner){0}, report);
    if (mknod(path, S_IFREG | 0644, 0)) fail_at(path);
    report(path);
}

void remove_mount_points(char **arguments) {
    for (struct stat info; *arguments; arguments++)
        if (!lstat(*arguments, &info) && (S_ISDIR(info.st_mode) || !info.st_size))
            remove(*arguments);
}

void mount_bind(char **arguments) {
    const char *target = arguments[1];
    if (mount(arguments[0], target, NULL, MS_BIND, NULL) ||
        (is_set(arguments[2]) && mount(NULL, target, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL)))
        fail_at(target);
}

void mount_tmpfs(char **arguments) {
    if (mount("tmpfs", arguments[0], "tmpfs", MS_NOSUID | MS_NODEV, arguments[1]))
        fail_at(arguments[0]);
}

void unmount(char **arguments) {
    for (; *arguments; arguments++) umount2(*arguments, MNT_DETACH | UMOUNT_NOFOLLOW);
}
