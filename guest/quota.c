#include "quota.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "cgroupfs.h"
#include "segments.h"
#include "util.h"

#define MAX_USER_GROUPS 256
/* A kill is counted before its victim has let go of its memory. */
#define SHORTAGE_MS 2000

struct user_group *user_groups;
static size_t user_group_count;

/* A memory cgroup is dear to make and to keep, and most sandboxes have only their administrator. */
static bool has_own(enum controller controller, uint64_t user) {
    return controller == PIDS || cgroupfs_is_v2() || user != ADMINISTRATOR;
}

static const char *file_of(enum controller controller, uint64_t user, const char *file) {
    return has_own(controller, user) ? user_path(user, file) : file;
}

static bool make_directories(uint64_t user) {
    for (enum controller each = PIDS; each <= CPU; each++) {
        if (!has_own(each, user)) continue;
        if (mkdirat(cgroupfs_directory(each), user_path(user, ""), 0755) && errno != EEXIST)
            return false;
    }
    if (cgroupfs_is_v2())
        return cgroupfs_write(PIDS, user_path(user, "cgroup.subtree_control"), "+pids");
    /* v1 holds a cgroup's sockets to the limits above it only once it has been given its own. */
    return !has_own(MEMORY, user) ||
           cgroupfs_write(MEMORY, user_path(user, "memory.kmem.tcp.limit_in_bytes"), "-1");
}

static bool set(enum controller controller, uint64_t user, const char *file, uint64_t limit) {
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, limit);
    const char *unlimited = controller == PIDS || cgroupfs_is_v2() ? "max" : "-1";
    return cgroupfs_write(controller, user_path(user, file), limit ? text : unlimited);
}

static bool set_limits(struct quota quota) {
    uint64_t user = quota.user;
    if (!set(PIDS, user, "pids.max", quota.processes)) return false;
    if (cgroupfs_is_v2())
        return set(MEMORY, user, "memory.max", quota.memory_bytes) &&
               set(CPU, user, "cpu.max", quota.cpu_us);
    /* The limit with swap, where there is one, may never be the lower of the two. */
    const char *with_swap = "memory.memsw.limit_in_bytes";
    set(MEMORY, user, with_swap, 0);
    return set(MEMORY, user, "memory.limit_in_bytes", quota.memory_bytes) &&
           (set(MEMORY, user, with_swap, quota.memory_bytes) || errno == ENOENT) &&
           /* v1 refuses a quota above an ancestor's, which is then the tighter limit. */
           (set(CPU, user, "cpu.cfs_quota_us", quota.cpu_us) ||
            (errno == EINVAL && set(CPU, user, "cpu.cfs_quota_us", 0)));
}

struct user_group *quota_find(uint64_t user) {
    struct user_group *group = user_groups;
    while (group && group->quota.user != user) group = group->next;
    return group;
}

struct user_group *quota_apply(struct quota quota) {
    struct user_group *group = quota_find(quota.user);
    if (!group) {
        errno = EUSERS;
        if (quota.user != ADMINISTRATOR && user_group_count >= MAX_USER_GROUPS) return NULL;
        if (!make_directories(quota.user)) return NULL;
        group = allocate(sizeof *group);
        *group = (struct user_group){user_groups, {.user = quota.user}, .in_force = true};
        user_groups = group;
        user_group_count++;
    }
    if (!group->in_force || memcmp(&group->quota, &quota, sizeof quota)) {
        group->quota = quota;
        group->in_force = quota.user != ADMINISTRATOR && set_limits(quota);
    }
    return group->in_force ? group : NULL;
}

bool quota_join(uint64_t user) {
    return cgroupfs_write(MEMORY, file_of(MEMORY, user, "tasks"), "0") &&
           cgroupfs_write(CPU, file_of(CPU, user, "tasks"), "0");
}

uint64_t quota_oom_kills(uint64_t user) {
    const char *file = cgroupfs_is_v2() ? "memory.events" : "memory.oom_control";
    return cgroupfs_read(MEMORY, file_of(MEMORY, user, file), "oom_kill ");
}

void quota_relieve(uint64_t user, uint64_t oom_kills) {
    struct user_group *group = quota_find(user);
    if (!group || !oom_kills) return;
    if (oom_kills > group->oom_kills_seen) group->short_until_ms = now_ms() + SHORTAGE_MS;
    group->oom_kills_seen = oom_kills;
    if (now_ms() >= group->short_until_ms) return;
    const char *file = cgroupfs_is_v2() ? "memory.max" : "memory.limit_in_bytes";
    uint64_t shared = cgroupfs_read(MEMORY, file, ""), own = group->quota.memory_bytes;
    /* A user can reach its own limit at will, which must cost nobody else a segment. */
    if (own && (!shared || own < shared))
        segments_reclaim(group->uid, own);
    else if (shared)
        segments_reclaim(ANY_MAKER, shared);
}
