/* The applets that fit a session's files to it. They run as root, before any command.
 *
 * They never fail: a sandbox that has broken /etc, or filled its disk, must still boot so that its
 * owner can mend it.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../account.h"
#include "../util.h"
#include "applet.h"

#define MARK " # set by pinfold\n"
#define DRAFT "/etc/.pinfold-draft"
#define MAX_FILE_BYTES (1 << 20)

/* False for a file that is best left alone. A missing one reads as empty. */
static bool load(const char *path, char text[MAX_FILE_BYTES + 1]) {
    struct stat info;
    *text = 0;
    if (lstat(path, &info)) return true;
    if (!S_ISREG(info.st_mode) || info.st_size > MAX_FILE_BYTES) return false;
    int fd = open(path, O_RDONLY);
    ssize_t length = read(fd, text, MAX_FILE_BYTES);
    close_fd(&fd);
    if (length < 0) return false;
    text[length] = 0;
    return strlen(text) == (size_t)length;
}

static void store(const char *path, const char *old, const struct buffer *new) {
    if (strlen(old) == new->length && !memcmp(old, new->data, new->length)) return;
    int fd = open(DRAFT, O_WRONLY | O_CREAT | O_EXCL, 0644);
    if (!write_all(fd, new->data, new->length) || rename(DRAFT, path)) unlink(DRAFT);
    close_fd(&fd);
}

static void append(struct buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}

static void name_host(const char *hostname) {
    static char old[MAX_FILE_BYTES + 1];
    struct buffer new = {0};
    mkdir("/etc", 0755);
    append(&new, hostname);
    append(&new, "\n");
    if (load("/etc/hostname", old)) store("/etc/hostname", old, &new);

    new.length = 0;
    if (load("/etc/hosts", old)) {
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
        store("/etc/hosts", old, &new);
    }
    buffer_free(&new);
}

static void make_working_directory(char *path, const char *user) {
    if (!access(path, F_OK)) return;
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0755);
    }
    struct account account;
    if (mkdir(path, 0755) || !account_find(user, &account)) return;
    if (chown(path, account.uid, account.gid)) rmdir(path);
}

void prepare(char **arguments) {
    name_host(arguments[0]);
    if (!mkdir("/tmp", 0700)) chmod("/tmp", 01777);
    make_working_directory(arguments[2], arguments[1]);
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
