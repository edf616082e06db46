/* Small pieces that every part uses. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Allocates zeroed memory. The windows bound what the guest holds, so running out is fatal. */
void *allocate(size_t size);
_Noreturn void die(const char *step);
uint64_t now_ms(void);
/* Closes *fd if it is open, and leaves it -1. */
void close_fd(int *fd);
/* Says whether all writers of `fd` have closed it. Some of what they wrote may still be unread. */
bool is_hung_up(int fd);
bool write_all(int fd, const void *data, size_t size);
/* Writes text to a file that exists. False leaves the cause in errno. */
bool write_text(int directory, const char *path, const char *text);

/* Forks a child that may follow the sandbox's paths. It has no descriptors, since /proc/self/fd
 * would lead to the guest's own. */
pid_t fork_helper(void);
/* Waits for a helper. Sandbox root can stop one, which is then killed so as not to hold us up. */
void await_helper(pid_t helper);

/* A queue of bytes. All zeroes is an empty one. */
struct buffer {
    char *data;
    size_t start, length, capacity;
};

static inline char *buffer_head(const struct buffer *buffer) {
    return buffer->data + buffer->start;
}
/* Makes room for `size` more bytes at the end. Whoever fills it adds to `length`. */
char *buffer_reserve(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_consume(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);
/* Gives back the memory of a buffer that is empty. */
void buffer_trim(struct buffer *buffer);

/* Takes fields off the front of a payload. Each call fails rather than pass its end. */
struct cursor {
    char *at;
    size_t left;
};

bool take(struct cursor *cursor, void *into, size_t size);
char *take_string(struct cursor *cursor);
