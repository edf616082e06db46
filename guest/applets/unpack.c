/* The applet that writes uploaded entries. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../util.h"
#include "../wire.h"
#include "applet.h"
#include "draft.h"

/* Syncing a filesystem also waits for what every other sandbox wrote there, so a small upload
 * syncs its files one by one. A large one would take too long that way. */
#define SYNCED_SINGLY 16
#define MAX_FILESYSTEMS 16

/* A new directory's mode and time are set last: filling it needs the one and changes the other. */
static struct made_directory {
    struct made_directory *next;
    struct entry entry;
    char path[];
} *made_directories;

static struct {
    dev_t device;
    int fd;
} unsynced[MAX_FILESYSTEMS];
static size_t unsynced_count;

static enum { NO_SYNC, SYNC_EACH, SYNC_AT_END } sync_mode;

static char chunk[MAX_EVENT_BYTES];

/* The file being written. */
static struct {
    const char *path;
    struct entry entry;
    struct stat old; /* all zeroes if it is new */
} current;

static void receive(void *into, size_t size) {
    if (fread(into, 1, size, stdin) == size) return;
    errno = EPIPE;
    fail_at("the upload");
}

static void receive_path(char path[PATH_MAX], const char *root, uint32_t length) {
    size_t start =
        root ? (size_t)snprintf(path, PATH_MAX, "%s/", strcmp(root, "/") ? root : "") : 0;
    errno = ENAMETOOLONG;
    if (start + length >= PATH_MAX) fail_at(root ? root : "a link's target");
    receive(path + start, length);
    path[start + length] = 0;
}

static struct timespec time_of(int64_t ns) {
    return (struct timespec){ns / 1000000000, ns % 1000000000};
}

static void set_time(const char *path, int64_t ns) {
    struct timespec times[] = {time_of(ns), time_of(ns)};
    if (ns > 0) utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

static void make_durable(char *path) {
    if (sync_mode == SYNC_EACH) sync_parent(path);
    if (sync_mode != SYNC_AT_END) return;
    char *slash = strrchr(path, '/');
    *slash = 0;
    int fd = open(slash == path ? "/" : path, O_RDONLY | O_DIRECTORY);
    *slash = '/';
    struct stat info;
    if (fd < 0 || fstat(fd, &info)) fail_at(path);
    size_t i = 0;
    while (i < unsynced_count && unsynced[i].device != info.st_dev) i++;
    if (i < unsynced_count || i == MAX_FILESYSTEMS) {
        close(fd);
        return;
    }
    unsynced[unsynced_count].device = info.st_dev;
    unsynced[unsynced_count++].fd = fd;
}

/* Stats `path` through any symlink that does not dangle. Returns zeroes if nothing is there. */
static struct stat find_file(char *path) {
    char resolved[PATH_MAX];
    struct stat info;
    if (!lstat(path, &info) && S_ISLNK(info.st_mode) && realpath(path, resolved))
        strcpy(path, resolved);
    if (lstat(path, &info)) return (struct stat){0};
    if (S_ISLNK(info.st_mode)) return info;
    errno = S_ISDIR(info.st_mode) ? EISDIR : ENXIO;
    if (!S_ISREG(info.st_mode)) fail_at(path);
    return info;
}

/* In a group's directory, what the group may read it may also change. */
static mode_t mode_at(char *path, mode_t mode) {
    char *slash = strrchr(path, '/');
    struct stat parent;
    *slash = 0;
    bool shared = !stat(path, &parent) && parent.st_mode & S_ISGID && parent.st_mode & S_IWGRP;
    *slash = '/';
    return shared && mode & S_IRGRP ? mode | (mode & S_IRWXU) >> 3 : mode;
}

static void finish_file(int fd) {
    struct timespec times[] = {time_of(current.entry.mtime_ns), time_of(current.entry.mtime_ns)};
    /* Someone else's file keeps its mode. */
    if ((S_ISREG(current.old.st_mode) && fchown(fd, (uid_t)-1, current.old.st_gid) &&
         errno != EPERM) ||
        (fchmod(fd, current.entry.mode & 0777) && errno != EPERM))
        fail_at(current.path);
    if (current.entry.mtime_ns > 0) futimens(fd, times);
    if (sync_mode == SYNC_EACH && fsync(fd) && errno != EINVAL) fail_at(current.path);
}

/* A read-only file may be sent again as it is, so that a copy of git's objects can be repeated. */
static void require_unchanged(const char *path, const struct entry *entry, const struct stat *old) {
    static char present[sizeof chunk];
    int refusal = errno, fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    bool same = fd >= 0 && !(entry->mode & 0222) && entry->size == (uint64_t)old->st_size;
    for (uint64_t left = entry->size; same && left;) {
        size_t size = MIN(left, sizeof chunk);
        receive(chunk, size);
        same = read(fd, present, size) == (ssize_t)size && !memcmp(chunk, present, size);
        left -= size;
    }
    close_fd(&fd);
    errno = refusal;
    if (!same) fail_at(path);
}

static void write_file(char *path, const struct entry *entry) {
    struct stat old = current.old = find_file(path);
    /* A rename asks only the directory, and would replace a file that was made read-only. */
    if (S_ISREG(old.st_mode) && access(path, W_OK)) {
        require_unchanged(path, entry, &old);
        return;
    }
    bool keeps_mode = S_ISREG(old.st_mode) && entry->flags & ENTRY_KEEP_MODE;
    current.path = path;
    current.entry = *entry;
    current.entry.mode = keeps_mode ? old.st_mode : mode_at(path, entry->mode);

    int draft = draft_open(path, entry->size), fd = draft;
    if (draft < 0 &&
        (fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY, 0600)) < 0)
        fail_at(path);
    for (uint64_t left = entry->size; left;) {
        size_t size = MIN(left, sizeof chunk);
        receive(chunk, size);
        if (!write_all(fd, chunk, size)) fail_at(path);
        left -= size;
    }
    if (draft < 0) {
        finish_file(fd);
        if (close(fd)) fail_at(path);
    } else if (!old.st_mode ||
               (S_ISREG(old.st_mode) && old.st_uid == geteuid() && old.st_nlink == 1)) {
        draft_publish(draft, path, finish_file);
    } else {
        /* A new file in its place would lose its owner or its other names. */
        draft_overwrite(draft, path, finish_file);
    }
}

static void write_link(const char *path, const char *target, const struct entry *entry) {
    draft_publish_link(path, target, S_ISLNK(entry->mode));
    set_time(path, entry->mtime_ns);
}

static void write_directory(char *path, const struct entry *entry) {
    /* With the group's bits from the start, or what goes into it would not count as shared. */
    mode_t mode = mode_at(path, entry->mode);
    if (mkdir(path, S_IRWXU | (mode & S_IRWXG))) {
        struct stat info;
        if (errno != EEXIST || stat(path, &info) || !S_ISDIR(info.st_mode)) fail_at(path);
        return;
    }
    struct made_directory *made = allocate(sizeof *made + strlen(path) + 1);
    made->next = made_directories;
    made->entry = *entry;
    made->entry.mode = mode;
    strcpy(made->path, path);
    made_directories = made;
}

/* Sets the new directories' modes, even after a failure, or they would stay closed to others. */
static void finish_directories(void) {
    for (struct made_directory *made; (made = made_directories); free(made)) {
        made_directories = made->next;
        struct stat info;
        if (stat(made->path, &info)) continue;
        set_time(made->path, made->entry.mtime_ns);
        chmod(made->path, (made->entry.mode & 01777) | (info.st_mode & S_ISGID));
    }
}

void unpack(char **arguments) {
    const char *root = arguments[0];
    atexit(finish_directories);
    drafts_init();
    sync_mode = is_set(arguments[1]) ? SYNC_EACH : NO_SYNC;

    struct entry entry;
    for (size_t count = 0; receive(&entry, sizeof entry), entry.mode; count++) {
        if (sync_mode && count == SYNCED_SINGLY) sync_mode = SYNC_AT_END;
        char path[PATH_MAX], target[PATH_MAX];
        receive_path(path, root, entry.name_length);
        receive_path(target, S_ISLNK(entry.mode) ? NULL : root, entry.target_length);
        make_parents(path);
        if (S_ISDIR(entry.mode))
            write_directory(path, &entry);
        else if (entry.target_length)
            write_link(path, target, &entry);
        else
            write_file(path, &entry);
        make_durable(path);
    }
    finish_directories();
    for (size_t i = 0; i < unsynced_count; i++)
        if (syncfs(unsynced[i].fd)) fail_at(root);
}
