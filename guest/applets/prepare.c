/* The applets that fit a session's files to it. They run as root, before any command.
 *
 * They never fail: a sandbox that has broken /etc, or filled its disk, must still boot so that its
 * owner can mend it.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../account.h"
#include "../util.h"
#include "applet.h"

#define MARK " # set by pinfold\n"
#define CAS_BEGIN "\n# Added by Pinfold for this sandbox\n"
#define CAS_END "# End of what Pinfold added\n"
#define DRAFT "/etc/.pinfold-draft"
#define MAX_FILE_BYTES (1 << 20)

static char old[MAX_FILE_BYTES + 1];

/* Reads a file into `old`. False for one that is best left alone. A missing one reads as empty. */
static bool load(const char *path) {
    struct stat info;
    *old = 0;
    if (lstat(path, &info)) return true;
    if (!S_ISREG(info.st_mode) || info.st_size > MAX_FILE_BYTES) return false;
    int fd = open(path, O_RDONLY);
    ssize_t length = read(fd, old, MAX_FILE_BYTES);
    close_fd(&fd);
    if (length < 0) return false;
    old[length] = 0;
    return strlen(old) == (size_t)length;
}

static void store(const char *path, const struct buffer *new) {
    if (strlen(old) == new->length && !memcmp(old, new->data, new->length)) return;
    unlink(DRAFT);
    int fd = open(DRAFT, O_WRONLY | O_CREAT | O_EXCL, 0644);
    if (!write_all(fd, new->data, new->length) || rename(DRAFT, path)) unlink(DRAFT);
    close_fd(&fd);
}

static void append(struct buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}

static void name_host(const char *hostname) {
    struct buffer new = {0};
    append(&new, hostname);
    append(&new, "\n");
    if (load("/etc/hostname")) store("/etc/hostname", &new);

    new.length = 0;
    if (load("/etc/hosts")) {
        if (!strstr(old, "localhost")) append(&new, "127.0.0.1 localhost\n::1 localhost\n");
        append(&new, "127.0.1.1 ");
        append(&new, hostname);
        append(&new, MARK);
        for (const char *line = old; *line;) {
            size_t length = strcspn(line, "\n");
            length += line[length] == '\n';
            if (!memmem(line, length, MARK, strlen(MARK))) buffer_append(&new, line, length);
            line += length;
        }
        store("/etc/hosts", &new);
    }
    buffer_free(&new);
}

static void try_making_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0755);
    }
}

static void make_working_directory(char *path, const char *user) {
    if (!access(path, F_OK)) return;
    try_making_parents(path);
    struct account account;
    if (mkdir(path, 0755) || !account_find(user, &account)) return;
    if (chown(path, account.uid, account.gid)) rmdir(path);
}

/* Adds CAs to the bundle, replacing those of an earlier session, perhaps of another sandbox. */
static void trust(const char *bundle, const char *cas) {
    char path[PATH_MAX];
    if (!realpath(bundle, path)) {
        puts("no bundle");
        return;
    }
    if (!load(path)) return;
    const char *begin = strstr(old, CAS_BEGIN), *end = begin ? strstr(begin, CAS_END) : NULL;
    struct buffer new = {0};
    buffer_append(&new, old, end ? (size_t)(begin - old) : strlen(old));
    if (end) append(&new, end + strlen(CAS_END));
    append(&new, CAS_BEGIN);
    append(&new, cas);
    append(&new, CAS_END);
    store(path, &new);
    buffer_free(&new);
}

/* Replaces whatever is at `path`, even a symlink: many images link resolv.conf elsewhere. */
static void place(char *path, char *text) {
    if (!*text) {
        unlink(path);
        return;
    }
    if (!load(path) || !*old) try_making_parents(path);
    store(path, &(struct buffer){.data = text, .length = strlen(text)});
}

void prepare(char **arguments) {
    name_host(arguments[0]);
    if (!mkdir("/tmp", 0700)) chmod("/tmp", 01777);
    make_working_directory(arguments[2], arguments[1]);
    trust(arguments[3], arguments[4]);
    for (char **pair = arguments + 5; pair[0] && pair[1]; pair += 2) place(pair[0], pair[1]);
}

/* A new drive is root's, and one from another image may belong to a uid that means nothing here. */
void claim(char **arguments) {
    struct stat info;
    struct account account;
    char owner[16];
    if (stat(arguments[0], &info)) return;
    snprintf(owner, sizeof owner, "%u", info.st_uid);
    if (info.st_uid && account_find(owner, &account) && account.name) return;
    if (!account_find(arguments[1], &account) || account.uid == info.st_uid) return;
    if (chown(arguments[0], account.uid, account.gid)) perror(arguments[0]);
}
