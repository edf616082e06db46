#include "draft.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "../util.h"
#include "applet.h"

#define COPY_BYTES (1u << 30)
#define MOST_IN_MEMORY (1u << 20)

static char name[PATH_MAX + 32];
static bool has_name, is_linkable;
static sigset_t usual_mask;

static void remove_name(void) {
    if (has_name) unlink(name);
    has_name = false;
}

static void pause_for_host(int number) {
    sigset_t resume;
    sigemptyset(&resume);
    sigaddset(&resume, SIGUSR2);
    write_all(STDOUT_FILENO, "", 1);
    /* SIGSTOP followed by SIGCONT interrupts the wait, so it is repeated. */
    int error = errno;
    while (sigwaitinfo(&resume, NULL) < 0) continue;
    errno = error;
}

/* The guest starts an applet with USR1 and USR2 blocked, so that neither can come too early. */
void drafts_init(void) {
    atexit(remove_name);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = pause_for_host, .sa_flags = SA_RESTART},
              NULL);
    sigemptyset(&usual_mask);
    sigaddset(&usual_mask, SIGUSR2);
    sigprocmask(SIG_SETMASK, &usual_mask, NULL);
}

static void hold_signals(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
}

static void name_beside(const char *path, const char *leaf) {
    snprintf(name, sizeof name, "%.*s/%s", (int)(strrchr(path, '/') - path), path, leaf);
}

static void begin_naming(const char *path) {
    char leaf[32];
    snprintf(leaf, sizeof leaf, DRAFT_PREFIX "%d", getpid());
    name_beside(path, leaf);
    hold_signals();
    unlink(name);
    has_name = true;
}

/* Removes the temporary name even after a rename, which keeps it if both names are one file. */
static void end_naming(void) {
    int error = errno;
    remove_name();
    sigprocmask(SIG_SETMASK, &usual_mask, NULL);
    errno = error;
}

/* Root seems able to create files in /proc and /sys, which are told by having no blocks. */
static bool can_create_in(const char *directory) {
    struct statvfs filesystem;
    return !access(directory, W_OK) && !statvfs(directory, &filesystem) && filesystem.f_blocks;
}

int draft_open(const char *path, uint64_t size) {
    name_beside(path, ".");
    int fd = open(name, O_RDWR | O_TMPFILE, 0600);
    is_linkable = fd >= 0;
    /* virtiofs has no such files, nor has overlayfs before Linux 6.10. */
    if (fd < 0 && errno == EOPNOTSUPP) {
        if (size <= MOST_IN_MEMORY && can_create_in(name)) return memfd_create("upload", 0);
        begin_naming(path);
        fd = open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
        end_naming();
    }
    if (fd < 0 && (errno == ENOSPC || errno == EDQUOT)) fail_at(path);
    return fd;
}

/* Copies a whole file. btrfs shares the data, so there it takes no time and no room. */
static void copy(int from, int to, const char *path) {
    off_t offset = 0;
    ssize_t length;
    while ((length = copy_file_range(from, &offset, to, NULL, COPY_BYTES, 0)) > 0) continue;
    /* That may not cross filesystems. Any other error comes again. */
    if (length)
        while ((length = sendfile(to, from, &offset, COPY_BYTES)) > 0) continue;
    if (length) fail_at(path);
}

static void publish_copy(int fd, const char *path, finisher *finish) {
    begin_naming(path);
    int named = open(name, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (named < 0) fail_at(path);
    copy(fd, named, path);
    finish(named);
    if (close(named) || rename(name, path)) fail_at(path);
    end_naming();
}

static void publish_itself(int fd, const char *path, finisher *finish) {
    char own[32];
    snprintf(own, sizeof own, "/proc/self/fd/%d", fd);
    finish(fd);
    /* Linked straight to `path`, it would raise neither IN_MOVED_TO nor IN_CLOSE_WRITE there. */
    begin_naming(path);
    if (linkat(AT_FDCWD, own, AT_FDCWD, name, AT_SYMLINK_FOLLOW) || rename(name, path))
        fail_at(path);
    has_name = false;
    end_naming();
}

void draft_publish(int fd, const char *path, finisher *finish) {
    (is_linkable ? publish_itself : publish_copy)(fd, path, finish);
    if (close(fd)) fail_at(path);
}

void draft_overwrite(int fd, const char *path, finisher *finish) {
    hold_signals();
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_NOCTTY, 0600);
    if (file < 0) fail_at(path);
    copy(fd, file, path);
    finish(file);
    if (close(file) || close(fd)) fail_at(path);
    end_naming();
}

void draft_publish_link(const char *path, const char *target, bool symbolic) {
    int (*make)(const char *, const char *) = symbolic ? symlink : link;
    begin_naming(path);
    if (make(target, name) || rename(name, path)) fail_at(path);
    end_naming();
}
