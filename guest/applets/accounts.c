/* The applets behind users and groups. Those that run as root work in directories that other users
 * can change, so they follow no symlink and act only on descriptors. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../util.h"
#include "applet.h"

#define LOCK_PATIENCE_S 15
#define MAX_DEPTH 256
#define OPEN_DIRECTORY (O_RDONLY | O_DIRECTORY | O_NOFOLLOW)
#define ACCESS_ACL "system.posix_acl_access"
#define DEFAULT_ACL "system.posix_acl_default"

struct team {
    uint32_t administrator, writers, readers;
};

/* As the kernel takes it, with the entries in the order that it demands. */
struct acl {
    uint32_t version;
    struct acl_entry {
        uint16_t tag, permissions;
        uint32_t id;
    } entries[7];
};

static uint32_t id_of(const char *text) {
    return (uint32_t)strtoul(text, NULL, 10);
}

void hold_lock(char **arguments) {
    int fd = open(arguments[0], O_WRONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK, 0600);
    alarm(LOCK_PATIENCE_S);
    if (fd < 0 || fcntl(fd, F_SETLKW, &(struct flock){.l_type = F_WRLCK})) fail_at(arguments[0]);
    alarm(0);
    write_all(1, "held", 4);
    pause();
}

void end_processes(char **unused) {
    /* Linux signals them all in one step, so none can fork its way out. */
    if (getuid()) kill(-1, SIGKILL);
}

/* Makes what is missing. The last directory is closed to all until it has its owner. */
static int open_directory(const char *path) {
    char *copy = strdup(path), *rest = copy;
    int fd = open("/", OPEN_DIRECTORY);
    for (char *name; (name = strsep(&rest, "/"));) {
        if (!*name) continue;
        if (mkdirat(fd, name, rest ? 0755 : 0700) && errno != EEXIST) fail_at(path);
        int child = openat(fd, name, OPEN_DIRECTORY);
        if (child < 0) fail_at(path);
        close(fd);
        fd = child;
    }
    free(copy);
    return fd;
}

static bool is_empty(int fd) {
    DIR *directory = fdopendir(dup(fd));
    struct dirent *found;
    while (directory && (found = readdir(directory)))
        if (!is_dot_or_dot_dot(found->d_name)) return false;
    return directory;
}

void make_home(char **arguments) {
    const char *path = arguments[0];
    int fd = open_directory(path);
    struct stat info, parent;
    if (fstat(fd, &info) || fstatat(fd, "..", &parent, 0)) fail_at(path);
    if (info.st_uid == id_of(arguments[1])) return;
    /* The top of a drive is given to the administrator if its owner is unknown at the start. */
    bool empty = is_empty(fd), is_drive = info.st_dev != parent.st_dev;
    errno = ENOTEMPTY;
    if (!empty && !is_drive) fail_at(path);
    fremovexattr(fd, ACCESS_ACL);
    fremovexattr(fd, DEFAULT_ACL);
    if (fchmod(fd, 0) || fchown(fd, id_of(arguments[1]), id_of(arguments[2])) || fchmod(fd, 0770))
        fail_at(path);
    if (empty) puts("new");
}

static struct acl acl_for(struct team team, bool executable) {
    enum { OWNER = 1, USER = 2, OWNING_GROUP = 4, GROUP = 8, MASK = 16, OTHERS = 32 };
    uint16_t reading = 4 | executable, all = reading | 2;
    struct acl_entry writers = {GROUP, all, team.writers}, readers = {GROUP, reading, team.readers};
    bool ordered = team.writers < team.readers;
    return (struct acl){2,
                        {{OWNER, all, ~0u},
                         {USER, all, team.administrator},
                         {OWNING_GROUP, all, ~0u},
                         ordered ? writers : readers,
                         ordered ? readers : writers,
                         {MASK, all, ~0u},
                         {OTHERS, 0, ~0u}}};
}

static bool grant(int fd, mode_t mode, struct team team) {
    struct acl acl = acl_for(team, S_ISDIR(mode) || mode & S_IXUSR);
    if (fchown(fd, (uid_t)-1, team.writers)) return false;
    /* A default ACL takes the place of the umask, and setgid hands the group down. */
    if (S_ISDIR(mode) && (fchmod(fd, 02770) || fsetxattr(fd, DEFAULT_ACL, &acl, sizeof acl, 0)))
        return false;
    return !fsetxattr(fd, ACCESS_ACL, &acl, sizeof acl, 0);
}

/* What is closed to the group, such as a key or someone's home, stays closed. */
static bool is_readable_by(struct team team, const struct stat *info) {
    return info->st_mode & (info->st_gid == team.writers ? S_IRGRP : S_IROTH);
}

static bool grant_below(int parent, dev_t device, struct team team, int depth) {
    DIR *directory = fdopendir(dup(parent));
    bool well = directory;
    for (struct dirent *found; well && (found = readdir(directory));) {
        if (is_dot_or_dot_dot(found->d_name)) continue;
        int fd = openat(parent, found->d_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
        struct stat info;
        if (fd >= 0 && !fstat(fd, &info) && is_readable_by(team, &info)) {
            if (S_ISDIR(info.st_mode) && info.st_dev == device && depth < MAX_DEPTH)
                well = grant_below(fd, device, team, depth + 1) && grant(fd, info.st_mode, team);
            /* A hard link may be to any file at all. */
            else if (S_ISREG(info.st_mode) && info.st_nlink == 1)
                well = grant(fd, info.st_mode, team);
        }
        if (well) close_fd(&fd);
    }
    if (well) closedir(directory);
    return well;
}

void share_directory(char **arguments) {
    const char *path = arguments[0];
    struct team team = {id_of(arguments[1]), id_of(arguments[2]), id_of(arguments[3])};
    int fd = open_directory(path);
    /* Another sandbox may have shared it already, on a drive that is read-only here. */
    struct acl wanted = acl_for(team, true), found;
    if (fgetxattr(fd, ACCESS_ACL, &found, sizeof found) == sizeof found &&
        !memcmp(&found, &wanted, sizeof found))
        return;
    struct stat info;
    if (fstat(fd, &info) || !grant_below(fd, info.st_dev, team, 0) ||
        fchown(fd, team.administrator, (gid_t)-1) || !grant(fd, info.st_mode, team))
        fail_at(path);
}
