/* The applet that ends a user's power to change a group's directory.
 *
 * Leaving the Linux group is not enough: a process keeps the groups that it started with, and the
 * owner of a file can always chmod it. This runs as root where other users can change things, so it
 * follows no symlink and acts only on descriptors.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../account.h"
#include "../util.h"
#include "acl.h"
#include "applet.h"

#define KILL_PATIENCE_MS 10000
#define MAX_DEPTH 2048
#define MAX_GROUPS 1024
#define MAX_PASSES 16

static struct {
    uid_t uid;
    gid_t groups[MAX_GROUPS];
    int group_count;
} user;
static uid_t heir;
static bool changed;

static bool is_member(gid_t gid) {
    for (int i = 0; i < user.group_count; i++)
        if (user.groups[i] == gid) return true;
    return false;
}

/* Says whether a live process of the user still has one of the `gids` that the user has lost. */
static bool is_stale(int pid, char **gids) {
    char path[32], *line = NULL;
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    FILE *status = fopen(path, "r");
    if (!status) return false;
    bool theirs = false, holds = false, alive = true;
    unsigned number;
    for (size_t size = 0; getline(&line, &size, status) > 0;) {
        if (!strncmp(line, "State:\tZ", 8)) alive = false;
        if (sscanf(line, "Threads: %u", &number) == 1) alive |= number > 1;
        if (sscanf(line, "Uid: %u", &number) == 1) theirs = number == user.uid;
        if (strncmp(line, "Groups:", 7) && strncmp(line, "Gid:", 4)) continue;
        for (char *word = strtok(line, " \t\n"); word; word = strtok(NULL, " \t\n"))
            for (char **gid = gids; *gid; gid++)
                holds |= !strcmp(word, *gid) && !is_member((gid_t)atol(word));
    }
    free(line);
    fclose(status);
    return theirs && holds && alive;
}

/* Kills those processes and waits for them, so that none changes a file behind the walk. */
static void kill_stale_processes(char **gids) {
    uint64_t deadline = now_ms() + KILL_PATIENCE_MS;
    for (bool any = true; any;) {
        any = false;
        DIR *processes = opendir("/proc");
        if (!processes) fail_at("/proc");
        for (struct dirent *found; (found = readdir(processes));) {
            int pid = atoi(found->d_name);
            if (pid > 1 && is_stale(pid, gids)) any |= !kill(pid, SIGKILL) || errno != ESRCH;
        }
        closedir(processes);
        errno = EBUSY;
        if (any && now_ms() > deadline) fail_at("the user's processes");
        if (any) usleep(1000);
    }
}

static bool applies_to_user(const struct acl_entry *entry, gid_t owning_group) {
    return (entry->tag == ACL_USER && entry->id == user.uid) ||
           (entry->tag == ACL_GROUP && is_member(entry->id)) ||
           (entry->tag == ACL_OWNING_GROUP && is_member(owning_group)) || entry->tag == ACL_OTHERS;
}

/* False leaves the cause in errno, which is ENODATA if there is no such ACL. */
static bool narrow_acl(int fd, const char *name, gid_t owning_group) {
    static struct {
        uint32_t version;
        struct acl_entry entries[XATTR_SIZE_MAX / sizeof(struct acl_entry) - 1];
    } acl;
    /* The kernel clears as much memory as it is offered. */
    ssize_t size = fgetxattr(fd, name, &acl, 256);
    if (size < 0 && errno == ERANGE) size = fgetxattr(fd, name, &acl, sizeof acl);
    if (size < 0 && errno == ENOTSUP) errno = ENODATA;
    if (size < 0) return false;
    bool narrowed = false;
    for (size_t i = 0; i < (size_t)size / sizeof(struct acl_entry); i++) {
        struct acl_entry *entry = &acl.entries[i];
        if (!(entry->permissions & ACL_WRITE) || !applies_to_user(entry, owning_group)) continue;
        entry->permissions ^= ACL_WRITE;
        narrowed = true;
    }
    if (narrowed && fsetxattr(fd, name, &acl, (size_t)size, 0)) return false;
    changed |= narrowed;
    return true;
}

static bool narrow_permissions(int fd, const struct stat *info) {
    if (S_ISDIR(info->st_mode) && !narrow_acl(fd, DEFAULT_ACL, info->st_gid) && errno != ENODATA)
        return false;
    if (narrow_acl(fd, ACCESS_ACL, info->st_gid)) return true;
    if (errno != ENODATA) return false;
    mode_t open_to_user = info->st_mode & (S_IWOTH | (is_member(info->st_gid) ? S_IWGRP : 0));
    if (open_to_user && fchmod(fd, info->st_mode & 07777 & ~open_to_user)) return false;
    changed |= open_to_user != 0;
    return true;
}

static bool take_ownership(int fd, struct stat *info) {
    if (info->st_uid != user.uid) return true;
    if (fchownat(fd, "", heir, (gid_t)-1, AT_EMPTY_PATH)) return false;
    changed = true;
    /* That has cleared any setuid bit, which must not come back with the mode. */
    return !fstat(fd, info);
}

static bool withdraw_from(int parent, const char *name, int depth);

static bool withdraw_below(int fd, int depth) {
    errno = ELOOP;
    DIR *directory = depth < MAX_DEPTH ? fdopendir(fd) : NULL;
    if (!directory) return false;
    for (struct dirent *found; errno = 0, found = readdir(directory);)
        if (!is_dot_or_dot_dot(found->d_name) && !withdraw_from(fd, found->d_name, depth + 1))
            return false;
    return !errno && !closedir(directory);
}

static bool withdraw_from(int parent, const char *name, int depth) {
    struct stat info;
    if (fstatat(parent, name, &info, AT_SYMLINK_NOFOLLOW)) return errno == ENOENT;
    bool plain = S_ISDIR(info.st_mode) || S_ISREG(info.st_mode);
    int fd = openat(parent, name, O_NOFOLLOW | (plain ? O_NONBLOCK | O_NOCTTY : O_PATH));
    if (fd < 0) return errno == ENOENT;
    if (fstat(fd, &info)) return false;
    bool done = take_ownership(fd, &info) && (!plain || narrow_permissions(fd, &info));
    /* Nobody can change a read-only drive. */
    if (!done && errno != EROFS) return false;
    return plain && S_ISDIR(info.st_mode) ? withdraw_below(fd, depth) : !close(fd);
}

void withdraw(char **arguments) {
    const char *path = arguments[0];
    struct account account;
    if (!account_find(arguments[1], &account) || !account.name) fail_at(arguments[1]);
    user.uid = account.uid;
    user.group_count = MAX_GROUPS;
    errno = E2BIG;
    if (getgrouplist(account.name, account.gid, user.groups, &user.group_count) < 0)
        fail_at("/etc/group");
    heir = (uid_t)atol(arguments[2]);
    kill_stale_processes(arguments + 3);

    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    int top = open_directory(path, false);
    /* Another member may move a file to where the walk has already been. */
    changed = top >= 0;
    for (int pass = 0; changed && pass < MAX_PASSES; pass++) {
        changed = false;
        if (!withdraw_from(top, ".", 0)) fail_at(path);
    }
}
