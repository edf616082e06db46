#include "cgroup.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cgroupfs.h"
#include "quota.h"
#include "util.h"

#define KILL_PATIENCE_MS 2000
#define CLONE_INTO_CGROUP_FLAG (1ull << 33)
#define EVERY_COMMAND 0

struct group {
    struct group *next;
    uint64_t user, id, refusals_seen;
    bool released;
};

static struct group *groups;
static uint64_t sandbox_refusals_seen;

static const char *path_of(const struct group *group, const char *file) {
    return command_path(group->user, group->id, file);
}

static const struct group *find(uint64_t id) {
    const struct group *group = groups;
    while (group && group->id != id) group = group->next;
    return group;
}

/* Moving another process stalls on a kernel-wide lock for many milliseconds. Being born in a
 * cgroup (v2) does not, nor does a thread that moves itself (v1). */
static pid_t fork_into_v2(const struct group *group) {
    int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    int target = openat(cgroupfs_directory(PIDS), path_of(group, ""), flags);
    if (target < 0) return -1;
    struct {
        uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls;
        uint64_t set_tid, set_tid_size, cgroup;
    } args = {.flags = CLONE_INTO_CGROUP_FLAG, .exit_signal = SIGCHLD, .cgroup = (uint64_t)target};
    /* The launcher's cookie lets this call, and no command's, through the seccomp filter. */
    const char *given = getenv("PINFOLD_COOKIE");
    uint64_t cookie = given ? strtoull(given, NULL, 10) : 0;
    pid_t pid = (pid_t)syscall(SYS_clone3, &args, sizeof args, 0L, 0L, 0L, cookie);
    close(target);
    return pid;
}

static pid_t fork_into_v1(const struct group *group) {
    pid_t pid = fork();
    if (!pid && !(quota_join(group->user) && cgroupfs_write(PIDS, path_of(group, "tasks"), "0")))
        die("join the command's cgroups");
    return pid;
}

pid_t cgroup_fork(uint64_t id, struct quota quota) {
    if (!quota_apply(quota)) return -1;
    if (mkdirat(cgroupfs_directory(PIDS), command_path(quota.user, id, ""), 0755)) return -1;
    struct group *group = allocate(sizeof *group);
    *group = (struct group){.next = groups, .user = quota.user, .id = id};
    groups = group;
    return cgroupfs_is_v2() ? fork_into_v2(group) : fork_into_v1(group);
}

/* Opens the list of a command's processes. Returns NULL if its cgroup is gone. */
static FILE *open_members(uint64_t id) {
    const struct group *group = find(id);
    if (!group) return NULL;
    int fd = openat(cgroupfs_directory(PIDS), path_of(group, "cgroup.procs"), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return NULL;
    FILE *members = fdopen(fd, "r");
    if (!members) die("list a cgroup");
    return members;
}

size_t cgroup_list(uint64_t id, pid_t *pids, size_t most) {
    FILE *members = open_members(id);
    if (!members) return 0;
    size_t count = 0;
    while (count < most && fscanf(members, "%d", &pids[count]) == 1) count++;
    fclose(members);
    return count;
}

void cgroup_signal(uint64_t id, int number, pid_t spared_group) {
    FILE *members = open_members(id);
    if (!members) return;
    for (int pid; fscanf(members, "%d", &pid) == 1;)
        if (pid > 1 && !(spared_group && getpgid(pid) == spared_group)) kill(pid, number);
    fclose(members);
}

void cgroup_kill(uint64_t id, void (*reap)(void)) {
    const struct group *group = find(id);
    if (!group) return;
    /* With forks refused, each round leaves fewer. */
    cgroupfs_write(PIDS, path_of(group, "pids.max"), "0");
    uint64_t deadline = now_ms() + KILL_PATIENCE_MS;
    while (cgroupfs_read(PIDS, path_of(group, "pids.current"), "") && now_ms() < deadline) {
        cgroup_signal(id, SIGKILL, 0);
        usleep(1000);
        reap();
    }
}

/* Removes the cgroups of one command or of all, but only those that are released and empty. */
static void remove_groups(uint64_t id) {
    for (struct group **link = &groups, *group; (group = *link);) {
        group->released |= group->id == id;
        bool wanted = group->released && (id == EVERY_COMMAND || group->id == id);
        if (wanted && !unlinkat(cgroupfs_directory(PIDS), path_of(group, ""), AT_REMOVEDIR)) {
            *link = group->next;
            free(group);
        } else {
            link = &group->next;
        }
    }
}

void cgroup_release(uint64_t id) {
    remove_groups(id);
}

void cgroups_sweep(void) {
    remove_groups(EVERY_COMMAND);
}

bool cgroups_exist(void) {
    return groups;
}

static uint64_t refusals_in(const char *path) {
    return cgroupfs_read(PIDS, path, "max ");
}

/* Kernels count a refusal either where the fork was or where the limit is, so look at both. */
uint64_t cgroup_refused_forks(uint64_t user, uint64_t id) {
    uint64_t count = refusals_in("pids.events");
    if (user != ADMINISTRATOR) count += refusals_in(user_path(user, "pids.events"));
    return count + refusals_in(command_path(user, id, "pids.events"));
}

static bool has_new_refusals(const char *path, uint64_t *seen) {
    uint64_t before = *seen;
    *seen = refusals_in(path);
    return *seen > before;
}

/* A fork loop's processes also die, so the count hovers a little under the limit. */
static bool is_nearly_full(const char *count_path, uint64_t limit) {
    return limit && cgroupfs_read(PIDS, count_path, "") * 10 >= limit * 9;
}

/* Finds the command with the most processes, among those of `user` or, for NULL, among all. */
static uint64_t find_hog(const struct user_group *user, bool refused) {
    uint64_t hog = 0, most = 0;
    for (struct group *group = groups; group; group = group->next) {
        if (user && group->user != user->quota.user) continue;
        refused |= has_new_refusals(path_of(group, "pids.events"), &group->refusals_seen);
        uint64_t count = cgroupfs_read(PIDS, path_of(group, "pids.current"), "");
        if (count > most) {
            most = count;
            hog = group->id;
        }
    }
    return refused ? hog : 0;
}

uint64_t cgroups_find_fork_hog(void) {
    for (struct user_group *user = user_groups; user; user = user->next) {
        uint64_t id = user->quota.user;
        if (!is_nearly_full(user_path(id, "pids.current"), user->quota.processes)) continue;
        bool refused = has_new_refusals(user_path(id, "pids.events"), &user->refusals_seen);
        uint64_t hog = find_hog(user, refused);
        if (hog) return hog;
    }
    if (!is_nearly_full("pids.current", cgroupfs_read(PIDS, "pids.max", ""))) return 0;
    return find_hog(NULL, has_new_refusals("pids.events", &sandbox_refusals_seen));
}
