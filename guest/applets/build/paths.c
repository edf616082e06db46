/* Resolves and makes paths in the sandbox's own root. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../applet.h"
#include "build.h"

#define MAX_SYMLINKS 40

void join(char path[PATH_MAX], const char *directory, const char *name) {
    bool needs_slash = *directory && *name && strcmp(directory, "/");
    if (snprintf(path, PATH_MAX, "%s%s%s", directory, needs_slash ? "/" : "", name) < PATH_MAX)
        return;
    errno = ENAMETOOLONG;
    fail_at(directory);
}

void resolve(const char *path, char resolved[PATH_MAX]) {
    char pending[PATH_MAX], next[PATH_MAX], target[PATH_MAX], *rest = pending;
    join(pending, path, "");
    strcpy(resolved, "/");
    int links = 0;
    for (char *name; (name = strsep(&rest, "/"));) {
        if (!strcmp(name, "..")) {
            char *slash = strrchr(resolved, '/');
            slash[slash == resolved] = 0;
        }
        if (!*name || is_dot_or_dot_dot(name)) continue;
        join(next, resolved, name);
        ssize_t length = readlink(next, target, sizeof target - 1);
        if (length < 0) {
            strcpy(resolved, next);
            continue;
        }
        errno = ELOOP;
        if (++links > MAX_SYMLINKS) fail_at(path);
        target[length] = 0;
        if (*target == '/') strcpy(resolved, "/");
        join(next, target, rest ? rest : "");
        rest = strcpy(pending, next);
    }
}

unsigned make_directories(char *path, struct owner owner) {
    struct stat info;
    if (!lstat(path, &info)) {
        errno = ENOTDIR;
        if (!S_ISDIR(info.st_mode)) fail_at(path);
        return 0;
    }
    unsigned made = 0;
    char *slash = strrchr(path, '/');
    if (slash > path) {
        *slash = 0;
        made = make_directories(path, owner);
        *slash = '/';
    }
    if (mkdir(path, 0755) || chown(path, owner.uid, owner.gid)) fail_at(path);
    return made + 1;
}
