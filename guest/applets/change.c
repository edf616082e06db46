/* The applets that make a directory and remove a path. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "applet.h"

void make_directory(char **arguments) {
    char *path = arguments[0];
    bool parents = is_set(arguments[1]);
    if (parents) make_parents(path);
    if (mkdir(path, 0777)) {
        struct stat info;
        if (errno != EEXIST || !parents || stat(path, &info) || !S_ISDIR(info.st_mode))
            fail_at(path);
    }
    if (is_set(arguments[2])) sync_parent(path);
}

bool remove_at(int parent, const char *name, bool recursive) {
    if (!unlinkat(parent, name, 0)) return true;
    if (errno != EISDIR) return false;
    if (!unlinkat(parent, name, AT_REMOVEDIR)) return true;
    if (errno != ENOTEMPTY || !recursive) return false;

    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    if (!directory) return false;
    for (struct dirent *found; (found = readdir(directory));) {
        if (is_dot_or_dot_dot(found->d_name)) continue;
        if (!remove_at(fd, found->d_name, true) && errno != ENOENT) return false;
    }
    closedir(directory);
    return !unlinkat(parent, name, AT_REMOVEDIR);
}

void remove_path(char **arguments) {
    if (!remove_at(AT_FDCWD, arguments[0], is_set(arguments[1]))) fail_at(arguments[0]);
    if (is_set(arguments[2])) sync_parent(arguments[0]);
}
