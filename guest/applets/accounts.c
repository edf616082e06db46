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

#include "../account.h"
#include "../util.h"
#include "acl.h"
#include "applet.h"

#define LOCK_PATIENCE_S 15
#define MAX_DEPTH 256
#define OPEN_DIRECTORY (O_RDONLY | O_DIRECTORY | O_NOFOLLOW)

struct team {
    uint32_t administrator, writers, readers;
};

struct acl {
    uint32_t version;
    struct acl_entry entries[7];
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

int open_directory(const char *path, bool make) {
    char *copy = strdup(path), *rest = copy;
    int fd = open("/", OPEN_DIRECTORY);
    for (char *name; fd >= 0 && (name = strsep(&rest, "/"));) {
        if (!*name) continue;
        /* The last directory is closed to all until it has its owner. */
        if (make && mkdirat(fd, name, rest ? 0755 : 0700) && errno != EEXIST) fail_at(path);
        int child = openat(fd, name, OPEN_DIRECTORY);
        if (child < 0 && (make || errno != ENOENT)) fail_at(path);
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
    int fd = open_directory(path, true);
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
    uint16_t reading = executable ? ACL_READ | ACL_EXECUTE : ACL_READ, all = reading | ACL_WRITE;
    struct acl_entry writers = {ACL_GROUP, all, team.writers};
    struct acl_entry readers = {ACL_GROUP, reading, team.readers};
    bool ordered = team.writers < team.readers;
    return (struct acl){ACL_VERSION,
                        {{ACL_OWNER, all, ~0u},
                         {ACL_USER, all, team.administrator},
                         {ACL_OWNING_GROUP, all, ~0u},
                         ordered ? writers : readers,
                         ordered ? readers : writers,
                         {ACL_MASK, all, ~0u},
                         {ACL_OTHERS, 0, ~0u}}};
}

static bool grant(int fd, mode_t mode, struct team team) {
    struct acl acl = acl_for(team, S_ISDIR(mode) || mode & S_IXUSR);
    if (fchown(fd, (uid_t)-1, team.writers)) return false;
    /* A default ACL takes the place of the umask, and setgid hands the group down. */
    if (S_ISDIR(mode) && (fchmod(fd, 02770) || fsetxattr(fd, DEFAULT_ACL, &acl, sizeof acl, 0)))
        return false;
    return !fsetxattr(fd, ACCESS_ACL, &acl, sizeof acl, 0);
}

/* Only what the group can already read is shared, so a key or someone's home stays closed. */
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
    int fd = open_directory(path, true);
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
