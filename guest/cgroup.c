#include "cgroup.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "util.h"

#define KILL_PATIENCE_MS 2000
#define CLONE_INTO_CGROUP_FLAG (1ull << 33)
/* Names the cgroup above all the commands. */
#define PARENT 0

struct group {
    struct group *next;
    uint64_t id, refusals_seen;
    bool released;
};

static struct group *groups;
static int parent_fd, descriptor_count;
static uint64_t parent_refusals_seen;

static bool is_v2(void) {
    return descriptor_count == 1;
}

void cgroups_init(int first_fd, int count) {
    parent_fd = first_fd;
    descriptor_count = count;
}

/* Valid until the next call. */
static const char *path_of(uint64_t id, const char *file) {
    static char path[64];
    if (id == PARENT) return file;
    snprintf(path, sizeof path, "%016" PRIx64 "/%s", id, file);
    return path;
}

/* The number after `key` in a file, or 0. */
static uint64_t number_in(int fd, const char *key) {
    char text[256];
    ssize_t length = pread(fd, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = 0;
    const char *found = strstr(text, key);
    return found ? strtoull(found + strlen(key), NULL, 10) : 0;
}

static uint64_t read_number(uint64_t id, const char *file, const char *key) {
    int fd = openat(parent_fd, path_of(id, file), O_RDONLY | O_CLOEXEC);
    uint64_t number = number_in(fd, key);
    close_fd(&fd);
    return number;
}

/* Moving another process stalls on a kernel-wide lock for many milliseconds. Being born in a
 * cgroup (v2) does not, nor does a thread that moves itself (v1). */
static pid_t fork_into_v2(uint64_t id, uint64_t cookie) {
    int target = openat(parent_fd, path_of(id, ""), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (target < 0) return -1;
    struct {
        uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls;
        uint64_t set_tid, set_tid_size, cgroup;
    } args = {.flags = CLONE_INTO_CGROUP_FLAG, .exit_signal = SIGCHLD, .cgroup = (uint64_t)target};
    pid_t pid = (pid_t)syscall(SYS_clone3, &args, sizeof args, 0L, 0L, 0L, cookie);
    close(target);
    return pid;
}

static pid_t fork_into_v1(uint64_t id) {
    pid_t pid = fork();
    if (pid) return pid;
    /* Outside its cgroups the command would be outside the sandbox's limits. */
    for (int i = 2; i < descriptor_count; i++)
        if (!write_all(parent_fd + i, "0", 1)) die("join a cgroup");
    if (!write_text(parent_fd, path_of(id, "tasks"), "0")) die("join the command's cgroup");
    return 0;
}

pid_t cgroup_fork(uint64_t id, uint64_t cookie) {
    if (mkdirat(parent_fd, path_of(id, ""), 0755)) return -1;
    struct group *group = allocate(sizeof *group);
    *group = (struct group){.next = groups, .id = id};
    groups = group;
    return is_v2() ? fork_into_v2(id, cookie) : fork_into_v1(id);
}

void cgroup_signal(uint64_t id, int number) {
    int fd = openat(parent_fd, path_of(id, "cgroup.procs"), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    FILE *members = fdopen(fd, "r");
    if (!members) die("list a cgroup");
    for (int pid; fscanf(members, "%d", &pid) == 1;)
        if (pid > 1) kill(pid, number);
    fclose(members);
}

void cgroup_kill(uint64_t id, void (*reap)(void)) {
    /* With forks refused, each round leaves fewer. */
    write_text(parent_fd, path_of(id, "pids.max"), "0");
    uint64_t deadline = now_ms() + KILL_PATIENCE_MS;
    while (read_number(id, "pids.current", "") && now_ms() < deadline) {
        cgroup_signal(id, SIGKILL);
        usleep(1000);
        reap();
    }
}

/* Only those that are released and empty go; PARENT stands for all of them. */
static void remove_groups(uint64_t id) {
    for (struct group **link = &groups, *group; (group = *link);) {
        group->released |= group->id == id;
        bool wanted = group->released && (id == PARENT || group->id == id);
        if (wanted && !unlinkat(parent_fd, path_of(group->id, ""), AT_REMOVEDIR)) {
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
    remove_groups(PARENT);
}

bool cgroups_exist(void) {
    return groups;
}

uint64_t cgroups_oom_kills(void) {
    if (is_v2()) return read_number(PARENT, "memory.events", "oom_kill ");
    return number_in(parent_fd + 1, "oom_kill ");
}

/* Kernels count a refusal either where the fork was or where the limit is, so look at both. */
uint64_t cgroup_refused_forks(uint64_t id) {
    return read_number(PARENT, "pids.events", "max ") + read_number(id, "pids.events", "max ");
}

static bool has_new_refusals(uint64_t id, uint64_t *seen) {
    uint64_t before = *seen;
    *seen = read_number(id, "pids.events", "max ");
    return *seen > before;
}

uint64_t cgroups_find_fork_hog(void) {
    /* A fork loop's processes also die, so the count hovers a little under the limit. */
    uint64_t limit = read_number(PARENT, "pids.max", "");
    if (!limit || read_number(PARENT, "pids.current", "") * 10 < limit * 9) return 0;

    bool refused = has_new_refusals(PARENT, &parent_refusals_seen);
    uint64_t hog = 0, most = 0;
    for (struct group *group = groups; group; group = group->next) {
        refused |= has_new_refusals(group->id, &group->refusals_seen);
        uint64_t count = read_number(group->id, "pids.current", "");
        if (count > most) {
            most = count;
            hog = group->id;
        }
    }
    return refused ? hog : 0;
}
