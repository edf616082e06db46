#include "etc.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAFT ".pinfold-draft"
#define MAX_FILE_BYTES (1 << 20)

static char old[MAX_FILE_BYTES + 1];

const char *etc_load(const char *path) {
    struct stat info;
    *old = 0;
    if (lstat(path, &info)) return old;
    if (!S_ISREG(info.st_mode) || info.st_size > MAX_FILE_BYTES) return NULL;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, old, MAX_FILE_BYTES);
    close_fd(&fd);
    if (length < 0) return NULL;
    old[length] = 0;
    return strlen(old) == (size_t)length ? old : NULL;
}

/* A rename cannot leave its filesystem. */
static const char *draft_for(const char *path) {
    return strncmp(path, "/dev/", strlen("/dev/")) ? "/etc/" DRAFT : "/dev/" DRAFT;
}

int etc_open_draft(const char *path) {
    unlink(draft_for(path));
    return open(draft_for(path), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
}

void etc_close_draft(const char *path, int fd, bool whole) {
    if (!whole || rename(draft_for(path), path)) unlink(draft_for(path));
    close_fd(&fd);
}

void etc_store(const char *path, const struct buffer *text) {
    if (strlen(old) == text->length && !memcmp(old, text->data, text->length)) return;
    int fd = etc_open_draft(path);
    etc_close_draft(path, fd, write_all(fd, text->data, text->length));
}

void append_text(struct buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}
