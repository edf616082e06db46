/* The applet that reports the changes in a directory, until it is killed or its time is up.
 *
 * inotify watches single directories, and its events are read some time after they happened. So a
 * directory is listed once its watch is in place, to find what came before the watch.
 */
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../util.h"
#include "../wire.h"
#include "applet.h"
#include "draft.h"
#include "watched.h"

#define EVENTS                                                                                     \
    (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF)
#define OPTIONS (IN_ONLYDIR | IN_EXCL_UNLINK)
/* A rename is two events. If the second is this late, the thing has left the directory. */
#define RENAME_MS 100
#define QUIET_MS 5000

static int inotify;
static struct watched *top;
static const char *top_path;
static bool recursive;
static char **excluded;

/* The first half of a rename, if `from` is set. */
static struct {
    struct watched *from;
    uint32_t cookie;
    bool is_directory;
    char name[NAME_MAX + 1];
} moving;

static void send_change(enum change_kind kind, bool is_directory, const char *path,
                        const char *old_path) {
    struct change change = {(uint8_t)kind, is_directory, (uint16_t)strlen(path),
                            (uint16_t)strlen(old_path)};
    fwrite(&change, sizeof change, 1, stdout);
    if (printf("%s%s", path, old_path) < 0) fail_at("the output");
}

/* Returns the full path of `name` in `directory`, which lasts until the next call. */
static char *path_of(const struct watched *directory, const char *name) {
    static char path[PATH_MAX];
    if (watched_path(directory, name, path, sizeof path)) return path;
    errno = ENAMETOOLONG;
    fail_at(top_path);
}

static char *relative_path_of(const struct watched *directory, const char *name) {
    return path_of(directory, name) + strlen(top_path) + 1;
}

static void report(enum change_kind kind, struct watched *in, const char *name, bool is_directory) {
    send_change(kind, is_directory, relative_path_of(in, name), "");
}

static bool is_excluded(const char *name) {
    for (char **pattern = excluded; *pattern; pattern++)
        if (!fnmatch(*pattern, name, 0)) return true;
    return !strncmp(name, DRAFT_PREFIX, strlen(DRAFT_PREFIX));
}

/* A directory that has gone or moved has an event on its way, and so has one that is opened up. */
static bool is_out_of_reach(void) {
    return errno == ENOENT || errno == ENOTDIR || errno == ELOOP || errno == EACCES;
}

static void follow(struct watched *parent, const char *name, bool announce);

/* Follows every directory in this one. With `is_new`, all that it holds is reported too. */
static void scan(struct watched *directory, bool is_new, bool announce) {
    DIR *listing = opendir(path_of(directory, "."));
    if (!listing && !is_out_of_reach()) fail_at(path_of(directory, "."));
    for (struct dirent *found; listing && (found = readdir(listing));) {
        const char *name = found->d_name;
        if (is_dot_or_dot_dot(name) || is_excluded(name)) continue;
        struct stat info;
        bool is_directory = found->d_type == DT_UNKNOWN
                                ? !lstat(path_of(directory, name), &info) && S_ISDIR(info.st_mode)
                                : found->d_type == DT_DIR;
        if (is_new && announce) report(CHANGE_CREATED, directory, name, is_directory);
        if (is_directory) follow(directory, name, announce);
    }
    if (listing) closedir(listing);
}

/* Makes sure that the directory `name` is watched, with all below it. */
static void follow(struct watched *parent, const char *name, bool announce) {
    if (!recursive) return;
    int number =
        inotify_add_watch(inotify, path_of(parent, name), EVENTS | OPTIONS | IN_DONT_FOLLOW);
    if (number < 0 && is_out_of_reach()) return;
    if (number < 0) fail_at(top_path);
    struct watched *known = watched_by_number(number);
    if (!known)
        scan(watched_add(inotify, number, parent, name), true, announce);
    else if (known == watched_by_name(parent, name))
        scan(known, false, announce);
    else
        known->was_seen_elsewhere = true;
}

static void removed(struct watched *in, const char *name, bool is_directory) {
    report(CHANGE_REMOVED, in, name, is_directory);
    struct watched *gone = watched_by_name(in, name);
    if (gone) watched_remove(inotify, gone);
}

static void end_move(void) {
    if (moving.from) removed(moving.from, moving.name, moving.is_directory);
    moving.from = NULL;
}

static void renamed(struct watched *in, const char *name) {
    char old_path[PATH_MAX];
    strcpy(old_path, relative_path_of(moving.from, moving.name));
    send_change(CHANGE_RENAMED, moving.is_directory, relative_path_of(in, name), old_path);
    struct watched *moved = watched_by_name(moving.from, moving.name);
    moving.from = NULL;
    if (moved) watched_move(inotify, moved, in, name);
    /* A directory that was made in it just before could not be found by its old path. */
    if (moving.is_directory) follow(in, name, true);
}

static void start_afresh(void) {
    while (top->first_child) watched_remove(inotify, top->first_child);
    scan(top, false, false);
}

/* A file that has no name yet, as an upload has none, goes by "#" and its inode's number. */
static bool is_nameless(struct watched *in, const char *name) {
    struct stat info;
    return *name == '#' && !name[1 + strspn(name + 1, "0123456789")] &&
           lstat(path_of(in, name), &info);
}

static void handle(const struct inotify_event *event) {
    const char *name = event->name;
    bool is_directory = event->mask & IN_ISDIR;
    bool has_name = event->len && !is_excluded(name);
    if (!has_name && !(event->mask & IN_Q_OVERFLOW)) return;
    if (!(event->mask & IN_MOVED_TO && event->cookie == moving.cookie)) end_move();
    if (!has_name) {
        start_afresh();
        send_change(CHANGE_OVERFLOW, true, "", "");
    }
    struct watched *in = watched_by_number(event->wd);
    if (!in) return;

    if (event->mask & IN_MOVED_FROM) {
        moving.from = in;
        moving.cookie = event->cookie;
        moving.is_directory = is_directory;
        snprintf(moving.name, sizeof moving.name, "%s", name);
    } else if (moving.from) {
        renamed(in, name);
    } else if (event->mask & IN_DELETE) {
        removed(in, name, is_directory);
    } else {
        bool is_new = event->mask & (IN_CREATE | IN_MOVED_TO);
        if (!is_new && is_nameless(in, name)) return;
        report(is_new ? CHANGE_CREATED : CHANGE_MODIFIED, in, name, is_directory);
        if (is_directory && (is_new || !watched_by_name(in, name))) follow(in, name, true);
    }
}

/* Handles the events of one read, and returns their size. */
static int handle_events(void) {
    static _Alignas(struct inotify_event) char buffer[64 << 10];
    ssize_t length = read(inotify, buffer, sizeof buffer);
    for (char *at = buffer; at < buffer + MAX(length, 0);) {
        const struct inotify_event *event = (void *)at;
        handle(event);
        at += sizeof *event + event->len;
    }
    return (int)MAX(length, 0);
}

static bool await_events(uint64_t patience_ms) {
    if (fflush(stdout)) fail_at("the output");
    return poll(&(struct pollfd){.fd = inotify, .events = POLLIN}, 1, (int)patience_ms) != 0;
}

void watch(char **arguments) {
    top_path = arguments[0];
    recursive = is_set(arguments[1]);
    uint64_t duration_ms = strtoull(arguments[2], NULL, 10);
    excluded = arguments + 3;

    inotify = inotify_init1(IN_NONBLOCK);
    int number = inotify < 0 ? -1 : inotify_add_watch(inotify, top_path, EVENTS | OPTIONS);
    if (number < 0) fail_at(top_path);
    top = watched_add(inotify, number, NULL, top_path);
    start_afresh();
    send_change(CHANGE_NONE, false, "", "");

    uint64_t deadline = duration_ms ? now_ms() + duration_ms : UINT64_MAX;
    for (uint64_t now; (now = now_ms()) < deadline;) {
        /* No event tells of a rename further up, or of a removal while a process is still in it. */
        bool is_there = inotify_add_watch(inotify, top_path, EVENTS | OPTIONS) == number;
        if (!moving.from && watched_take_strays()) scan(top, false, true);
        if (handle_events()) continue;
        if (moving.from) {
            if (!await_events(RENAME_MS)) end_move();
        } else if (!is_there) {
            errno = ENOENT;
            fail_at(top_path);
        } else if (!await_events(MIN(QUIET_MS, deadline - now))) {
            send_change(CHANGE_NONE, false, "", "");
        }
    }
    /* Nothing that happened in time may go unreported, however far behind the reader is. */
    int waiting = 0;
    ioctl(inotify, FIONREAD, &waiting);
    for (int size; waiting > 0 && (size = handle_events()); waiting -= size) continue;
    end_move();
}
