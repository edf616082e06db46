#include "applet.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../util.h"
#include "build/build.h"

static const struct {
    const char *verb;
    int fewest_arguments;
    void (*run)(char **arguments);
} applets[] = {
    {"read", 1, read_file},
    {"stat", 2, describe},
    {"list", 1, list_directory},
    {"pack", 1, pack},
    {"watch", 3, watch},
    {"mkdir", 3, make_directory},
    {"remove", 3, remove_path},
    {"unpack", 2, unpack},
    {"claim", 2, claim},
    {"lock", 1, hold_lock},
    {"end", 0, end_processes},
    {"home", 3, make_home},
    {"share", 4, share_directory},
    {"withdraw", 4, withdraw},
    {"layer", 0, pack_layer},
    /* These are for builds. */
    {"survey", 3, survey},
    {"gather", 1, gather},
    {"place", 4, place},
    {"copy", 5, copy},
    {"run", 6, run_step},
    {"trust", 1, lend_trust},
    {"point", 2, make_mount_point},
    {"unpoint", 0, remove_mount_points},
    {"bind", 3, mount_bind},
    {"tmpfs", 2, mount_tmpfs},
    {"unmount", 0, unmount},
};

int run_applet(int argc, char **argv) {
    for (size_t i = 0; i < COUNT(applets); i++) {
        if (argc <= applets[i].fewest_arguments || strcmp(argv[0], applets[i].verb)) continue;
        applets[i].run(argv + 1);
        return fflush(stdout) ? 1 : 0;
    }
    fputs("pinfold-guest is run by Pinfold, not by hand.\n", stderr);
    return 2;
}

void fail_at(const char *path) {
    fprintf(stderr, "%d %s", errno, path);
    exit(1);
}

bool is_set(const char *flag) {
    return *flag == '1';
}

bool is_dot_or_dot_dot(const char *name) {
    return !strcmp(name, ".") || !strcmp(name, "..");
}

void make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        if (mkdir(path, 0777) && errno != EEXIST) fail_at(path);
        *slash = '/';
    }
}

void sync_parent(char *path) {
    char *slash = strrchr(path, '/');
    *slash = 0;
    int fd = open(slash == path ? "/" : path, O_RDONLY | O_DIRECTORY);
    *slash = '/';
    /* A directory may allow writing but not reading, and some filesystems have nothing to sync. */
    if (fd >= 0 && fsync(fd) && errno != EINVAL) fail_at(path);
    close_fd(&fd);
}
