#include "prepare.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "account.h"
#include "etc.h"
#include "link.h"

#define CAS_BEGIN "\n# Added by Pinfold for this sandbox\n"
#define CAS_END "# End of what Pinfold added\n"

static void try_making_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0755);
    }
}

/* The directory appears with its owner. A snapshot or a kill may come at any step, and no later
 * session mends a directory that exists. */
static void make_working_directory(char *path, const char *user) {
    if (!access(path, F_OK)) return;
    try_making_parents(path);
    char draft[PATH_MAX];
    snprintf(draft, sizeof draft, "%s/.pinfold-directory", dirname(strdupa(path)));
    rmdir(draft);
    if (mkdir(draft, 0755)) return;
    struct account account;
    if (!account_find(user, &account)) account = (struct account){0};
    if (chown(draft, account.uid, account.gid) || rename(draft, path)) rmdir(draft);
}

/* Like the working directory, it gets its mode in the step that makes it. */
static void make_tmp(void) {
    mode_t mask = umask(0);
    mkdir("/tmp", 01777);
    umask(mask);
}

/* Says whether a file ends with `text`, without reading the rest from the disk. */
static bool ends_with(const char *path, const struct buffer *text) {
    struct stat info;
    off_t length = (off_t)text->length;
    if (stat(path, &info) || !S_ISREG(info.st_mode) || info.st_size < length) return false;
    char *end = allocate(text->length);
    int fd = open(path, O_RDONLY);
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    bool same = pread(fd, end, text->length, info.st_size - length) == length &&
                !memcmp(end, text->data, text->length);
    close_fd(&fd);
    free(end);
    return same;
}

/* Adds CAs to the bundle, replacing those of an earlier session, perhaps of another sandbox. */
static void trust(const char *bundle, const char *cas) {
    char path[PATH_MAX];
    if (!realpath(bundle, path)) return;
    struct buffer ours = {0}, new = {0};
    append_text(&ours, CAS_BEGIN);
    append_text(&ours, cas);
    append_text(&ours, CAS_END);
    const char *old = ends_with(path, &ours) ? NULL : etc_load(path);
    if (old) {
        const char *begin = strstr(old, CAS_BEGIN), *end = begin ? strstr(begin, CAS_END) : NULL;
        buffer_append(&new, old, end ? (size_t)(begin - old) : strlen(old));
        if (end) append_text(&new, end + strlen(CAS_END));
        buffer_append(&new, ours.data, ours.length);
        etc_store(path, &new);
    }
    buffer_free(&ours);
    buffer_free(&new);
}

/* Replaces whatever is at `path`, even a symlink: many images link resolv.conf elsewhere. */
static void place(char *path, char *text) {
    if (!*text) {
        unlink(path);
        return;
    }
    const char *old = etc_load(path);
    if (!old || !*old) try_making_parents(path);
    etc_store(path, &(struct buffer){.data = text, .length = strlen(text)});
}

bool prepare_files(struct cursor payload) {
    char *user = take_string(&payload), *directory = take_string(&payload);
    char *bundle = take_string(&payload), *cas = take_string(&payload);
    if (!cas) return false;
    pid_t pid = fork();
    if (pid < 0) return false;
    if (pid) {
        link_answer(PREPARED, access(bundle, F_OK) ? ENOENT : 0);
        return waitpid(pid, NULL, 0) == pid;
    }

    /* Before any path is followed: /proc/self/fd would lead to the guest's own descriptors. */
    if (syscall(SYS_close_range, 0, ~0u, 0)) _exit(1);
    make_tmp();
    make_working_directory(directory, user);
    trust(bundle, cas);
    for (char *path, *text; (path = take_string(&payload)) && (text = take_string(&payload));)
        place(path, text);
    _exit(0);
}
