/* The applet that writes uploaded entries. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../util.h"
#include "../wire.h"
#include "applet.h"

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
/* The file being written, until it takes the place of the real one. */
static char draft[PATH_MAX + 32];

static void remove_draft(void) {
    if (*draft) unlink(draft);
}

static void on_terminate(int number) {
    remove_draft();
    _exit(128 + number);
}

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

static void name_draft(const char *path) {
    int parent_length = (int)(strrchr(path, '/') - path);
    snprintf(draft, sizeof draft, "%.*s/.pinfold-upload-%d", parent_length, path, getpid());
    unlink(draft);
}

static void publish_draft(const char *path) {
    if (rename(draft, path)) fail_at(path);
    /* Renaming a hard link onto the file that it names leaves both. */
    remove_draft();
    *draft = 0;
}

static void set_time(const char *path, int64_t ns) {
    struct timespec time = {ns / 1000000000, ns % 1000000000};
    if (ns > 0) utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW);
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

/* Opens a draft where that gives the same result as writing in place, and else the file itself. */
static int open_for_writing(char *path, mode_t *old_mode) {
    char resolved[PATH_MAX];
    struct stat info;
    bool exists = !lstat(path, &info);
    if (exists && S_ISLNK(info.st_mode) && realpath(path, resolved)) {
        strcpy(path, resolved);
        exists = !lstat(path, &info);
    }
    if (exists && !S_ISLNK(info.st_mode)) {
        errno = S_ISDIR(info.st_mode) ? EISDIR : ENXIO;
        if (!S_ISREG(info.st_mode)) fail_at(path);
        *old_mode = info.st_mode;
    }
    if (!exists || (S_ISREG(info.st_mode) && info.st_uid == geteuid() && info.st_nlink == 1)) {
        name_draft(path);
        int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL, 0600);
        if (fd >= 0 && exists && fchown(fd, (uid_t)-1, info.st_gid) && errno != EPERM)
            fail_at(path);
        if (fd >= 0) return fd;
        *draft = 0;
        if (errno != EACCES) fail_at(path);
    }
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY, 0600);
    if (fd < 0) fail_at(path);
    return fd;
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

static void write_file(char *path, const struct entry *entry) {
    static char chunk[MAX_EVENT_BYTES];
    mode_t old_mode = 0;
    int fd = open_for_writing(path, &old_mode);
    for (uint64_t left = entry->size; left;) {
        size_t size = MIN(left, sizeof chunk);
        receive(chunk, size);
        if (!write_all(fd, chunk, size)) fail_at(path);
        left -= size;
    }
    /* Someone else's file keeps its mode. */
    mode_t mode =
        old_mode && entry->flags & ENTRY_KEEP_MODE ? old_mode : mode_at(path, entry->mode);
    if (fchmod(fd, mode & 0777) && errno != EPERM) fail_at(path);
    set_time(*draft ? draft : path, entry->mtime_ns);
    if ((sync_mode == SYNC_EACH && fsync(fd) && errno != EINVAL) || close(fd)) fail_at(path);
    if (*draft) publish_draft(path);
}

static void write_link(const char *path, const char *target, const struct entry *entry) {
    name_draft(path);
    if (S_ISLNK(entry->mode) ? symlink(target, draft) : link(target, draft)) fail_at(path);
    set_time(draft, entry->mtime_ns);
    publish_draft(path);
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

/* Also after a failure, or the directories would stay closed to everyone else. */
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
    atexit(remove_draft);
    signal(SIGTERM, on_terminate);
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
