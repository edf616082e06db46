#include "reports.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_TEXT_BYTES 8192

int reports_directory;
static struct buffer draft;

void reports_init(int directory) {
    reports_directory = directory;
}

void report_print(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *end = buffer_reserve(&draft, MAX_TEXT_BYTES);
    int length = vsnprintf(end, MAX_TEXT_BYTES, format, arguments);
    va_end(arguments);
    if (length > 0 && length < MAX_TEXT_BYTES) draft.length += (size_t)length;
}

/* The file is overwritten in place, since programs such as top keep it open. It is never emptied
 * first, so a reader always finds all of its lines. */
void report_publish(const char *name) {
    int fd = openat(reports_directory, name, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    off_t length = (off_t)draft.length;
    if (fd >= 0 && write_all(fd, buffer_head(&draft), draft.length) &&
        lseek(fd, 0, SEEK_END) > length)
        ftruncate(fd, length);
    close_fd(&fd);
    buffer_consume(&draft, draft.length);
}

const char *read_figures(int directory, const char *path) {
    static char text[MAX_TEXT_BYTES];
    int fd = openat(directory, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, text, sizeof text - 1);
    close_fd(&fd);
    text[length > 0 ? length : 0] = 0;
    return text;
}

uint64_t figure(const char *text, const char *key) {
    for (const char *found = text; (found = strstr(found, key)); found++)
        if (found == text || found[-1] == '\n') return strtoull(found + strlen(key), NULL, 10);
    return 0;
}
