/* The steps that make and write files, most of which are a cgroup's. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "steps.h"

bool change_directory(char **path) {
    return !chdir(*path);
}

bool make_directory(char **path) {
    return !mkdir(*path, 0755);
}

bool make_file(char **path) {
    return !mknod(*path, S_IFREG | 0644, 0);
}

bool write_text(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0) return false;
    errno = EIO; /* for a short write */
    bool written = write(fd, text, strlen(text)) == (ssize_t)strlen(text);
    int error = errno;
    close(fd);
    errno = error;
    return written;
}

bool write_file(char **path_text) {
    return write_text(path_text[0], path_text[1]);
}

bool give_file(char **path_id) {
    unsigned id = (unsigned)strtoul(path_id[1], NULL, 10);
    return !chown(path_id[0], id, id);
}

bool make_symlink(char **target_path) {
    return !symlink(target_path[0], target_path[1]);
}
