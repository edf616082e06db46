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

static unsigned make_file(const char *path) {
    struct stat info;
    if (!lstat(path, &info)) {
        errno = EISDIR;
        if (S_ISDIR(info.st_mode)) fail_at(path);
        return 0;
    }
    unsigned made = make_directories(dirname(strdupa(path)), (struct owner){0});
    if (mknod(path, S_IFREG | 0644, 0)) fail_at(path);
    return made + 1;
}

void make_mount_point(char **arguments) {
    char path[PATH_MAX];
    resolve(arguments[0], path);
    bool is_directory = is_set(arguments[1]);
    unsigned made = is_directory ? make_directories(path, (struct owner){0}) : make_file(path);
    printf("%s%c%u%c", path, 0, made, 0);
}

void remove_mount_points(char **arguments) {
    struct stat info;
    for (; arguments[0] && arguments[1]; arguments += 2) {
        char *path = arguments[0];
        for (int left = atoi(arguments[1]); left > 0; left--, path = dirname(path))
            if (!lstat(path, &info) && (S_ISDIR(info.st_mode) || !info.st_size)) remove(path);
    }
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
