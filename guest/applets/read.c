/* The applets that change nothing. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../util.h"
#include "../wire.h"
#include "applet.h"

static char chunk[MAX_EVENT_BYTES];

static void send_bytes(const void *data, size_t size) {
    if (fwrite(data, 1, size, stdout) != size) fail_at("the output");
}

/* `directory` and `leaf` say where the thing is; `name` is what to call it. */
static void send_entry(int directory, const char *leaf, const char *name, const struct stat *info) {
    char target[PATH_MAX];
    ssize_t length =
        S_ISLNK(info->st_mode) ? readlinkat(directory, leaf, target, sizeof target) : 0;
    if (length < 0) fail_at(name);
    struct entry entry = {
        .mode = info->st_mode,
        .uid = info->st_uid,
        .gid = info->st_gid,
        .name_length = (uint32_t)strlen(name),
        .target_length = (uint32_t)length,
        .size = (uint64_t)info->st_size,
    };
    if (__builtin_mul_overflow(info->st_mtim.tv_sec, 1000000000, &entry.mtime_ns) ||
        __builtin_add_overflow(entry.mtime_ns, info->st_mtim.tv_nsec, &entry.mtime_ns))
        entry.mtime_ns = info->st_mtim.tv_sec < 0 ? INT64_MIN : INT64_MAX;
    send_bytes(&entry, sizeof entry);
    send_bytes(name, entry.name_length);
    send_bytes(target, entry.target_length);
}

/* Returns how much was sent, which is less than `most` if the file ended first. */
static uint64_t send_content(int fd, uint64_t most, const char *name) {
    uint64_t sent = 0;
    /* Splicing spares two copies. What it cannot do, reading either does or explains. */
    if (most >= sizeof chunk && most != UINT64_MAX && !fflush(stdout))
        for (ssize_t length; sent < most; sent += (uint64_t)length)
            if ((length =
                     splice(fd, NULL, STDOUT_FILENO, NULL, MIN(sizeof chunk, most - sent), 0)) <= 0)
                break;
    while (sent < most) {
        ssize_t length = read(fd, chunk, MIN(sizeof chunk, most - sent));
        if (length < 0) fail_at(name);
        if (!length) break;
        send_bytes(chunk, (size_t)length);
        sent += (uint64_t)length;
    }
    return sent;
}

/* Opens a file only if it is regular, since any other kind could block or never end. */
static int open_regular(int directory, const char *leaf, const char *name, struct stat *info) {
    int fd = openat(directory, leaf, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    if (fd < 0 || fstat(fd, info)) fail_at(name);
    errno = S_ISDIR(info->st_mode) ? EISDIR : ENXIO;
    if (!S_ISREG(info->st_mode)) fail_at(name);
    return fd;
}

void read_file(char **arguments) {
    struct stat info;
    int fd = open_regular(AT_FDCWD, arguments[0], arguments[0], &info);
    send_entry(AT_FDCWD, "", "", &info);
    /* Files in /proc claim to be empty. Others stop at their size, however fast they grow. */
    send_content(fd, info.st_size ? (uint64_t)info.st_size : UINT64_MAX, arguments[0]);
}

void describe(char **arguments) {
    struct stat info;
    if (fstatat(AT_FDCWD, arguments[0], &info, is_set(arguments[1]) ? 0 : AT_SYMLINK_NOFOLLOW))
        fail_at(arguments[0]);
    send_entry(AT_FDCWD, arguments[0], "", &info);
}

static void pack_file(int directory, const char *leaf, const char *path, const char *name) {
    struct stat info;
    int fd = open_regular(directory, leaf, path, &info);
    send_entry(directory, leaf, name, &info);
    /* The size is already on its way, so a file that shrinks cannot be sent truthfully. */
    if (send_content(fd, (uint64_t)info.st_size, path) < (uint64_t)info.st_size) {
        errno = ESTALE;
        fail_at(path);
    }
    close(fd);
}

static char path[PATH_MAX];
static size_t root_length;

static void walk(int fd, bool deep) {
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    if (!directory) fail_at(path);
    size_t length = strlen(path);
    const char *name = path + root_length + 1;
    for (struct dirent *found; errno = 0, (found = readdir(directory));) {
        const char *leaf = found->d_name;
        if (is_dot_or_dot_dot(leaf)) continue;
        errno = ENAMETOOLONG;
        if (length + 1 + strlen(leaf) >= sizeof path) fail_at(path);
        path[length] = '/';
        strcpy(path + length + 1, leaf);

        struct stat info;
        if (fstatat(fd, leaf, &info, AT_SYMLINK_NOFOLLOW)) {
            if (errno == ENOENT) continue;
            fail_at(path);
        }
        if (deep && S_ISREG(info.st_mode))
            pack_file(fd, leaf, path, name);
        else
            send_entry(fd, leaf, name, &info);
        if (deep && S_ISDIR(info.st_mode))
            walk(openat(fd, leaf, O_RDONLY | O_DIRECTORY | O_NOFOLLOW), true);
    }
    path[length] = 0;
    if (errno) fail_at(path);
    closedir(directory);
}

static void walk_from(const char *root, bool deep) {
    snprintf(path, sizeof path, "%s", root);
    root_length = strlen(path);
    walk(open(root, O_RDONLY | O_DIRECTORY), deep);
}

void list_directory(char **arguments) {
    walk_from(arguments[0], false);
}

void pack(char **arguments) {
    walk_from(arguments[0], true);
}
