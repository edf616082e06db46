#include "cgroupfs.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util.h"

static int first_descriptor, descriptor_count;
static char built_path[96];

void cgroupfs_init(int first_fd, int count) {
    first_descriptor = first_fd;
    descriptor_count = count;
}

bool cgroupfs_is_v2(void) {
    return descriptor_count == 1;
}

int cgroupfs_directory(enum controller controller) {
    return first_descriptor + (cgroupfs_is_v2() ? 0 : (int)controller);
}

const char *user_path(uint64_t user, const char *file) {
    snprintf(built_path, sizeof built_path, "user-%" PRIx64 "/%s", user, file);
    return built_path;
}

const char *command_path(uint64_t user, uint64_t command, const char *file) {
    snprintf(built_path, sizeof built_path, "user-%" PRIx64 "/%016" PRIx64 "/%s", user, command,
             file);
    return built_path;
}

uint64_t cgroupfs_read(enum controller controller, const char *path, const char *key) {
    char text[256];
    int fd = openat(cgroupfs_directory(controller), path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, text, sizeof text - 1);
    close_fd(&fd);
    text[length > 0 ? length : 0] = 0;
    const char *found = strstr(text, key);
    return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

bool cgroupfs_write(enum controller controller, const char *path, const char *text) {
    return write_text(cgroupfs_directory(controller), path, text);
}
