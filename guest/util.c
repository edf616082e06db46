#include "util.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

void die(const char *step) {
    fprintf(stderr, "pinfold-guest: %s: %s\n", step, strerror(errno));
    _exit(1);
}

void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) die("allocate");
    return memory;
}

uint64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

void close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

bool is_hung_up(int fd) {
    struct pollfd polled = {.fd = fd};
    return poll(&polled, 1, 0) > 0 && polled.revents & POLLHUP;
}

bool write_all(int fd, const void *data, size_t size) {
    for (const char *at = data; size;) {
        ssize_t written = write(fd, at, size);
        if (written < 0) return false;
        at += written;
        size -= (size_t)written;
    }
    return true;
}

bool write_text(int directory, const char *path, const char *text) {
    int fd = openat(directory, path, O_WRONLY | O_CLOEXEC);
    if (fd < 0) return false;
    bool written = write_all(fd, text, strlen(text));
    int error = errno;
    close(fd);
    errno = error;
    return written;
}

pid_t fork_helper(void) {
    pid_t helper = fork();
    if (!helper && syscall(SYS_close_range, 0, ~0u, 0)) _exit(1);
    return helper;
}

void await_helper(pid_t helper) {
    int status;
    if (waitpid(helper, &status, WUNTRACED) > 0 && WIFSTOPPED(status)) kill(helper, SIGKILL);
}

char *buffer_reserve(struct buffer *buffer, size_t size) {
    size_t needed = buffer->length + size;
    if (buffer->start + needed > buffer->capacity) {
        if (buffer->length) memmove(buffer->data, buffer_head(buffer), buffer->length);
        buffer->start = 0;
        /* With half of it spare, each byte is moved about once. */
        if (2 * needed > buffer->capacity) {
            buffer->capacity = 2 * needed;
            buffer->data = realloc(buffer->data, buffer->capacity);
            if (!buffer->data) die("grow a buffer");
        }
    }
    return buffer_head(buffer) + buffer->length;
}

void buffer_append(struct buffer *buffer, const void *data, size_t size) {
    if (!size) return;
    memcpy(buffer_reserve(buffer, size), data, size);
    buffer->length += size;
}

void buffer_consume(struct buffer *buffer, size_t size) {
    buffer->length -= size;
    buffer->start = buffer->length ? buffer->start + size : 0;
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}

void buffer_trim(struct buffer *buffer) {
    if (!buffer->length) buffer_free(buffer);
}

bool take(struct cursor *cursor, void *into, size_t size) {
    if (size > cursor->left) return false;
    memcpy(into, cursor->at, size);
    cursor->at += size;
    cursor->left -= size;
    return true;
}

char *take_string(struct cursor *cursor) {
    char *string = cursor->at, *end = memchr(string, 0, cursor->left);
    if (!end) return NULL;
    cursor->left -= (size_t)(end + 1 - string);
    cursor->at = end + 1;
    return string;
}
