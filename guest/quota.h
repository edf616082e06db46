/* Each user has a cgroup, with that user's limits. They lie within the sandbox's own, so they need
 * no more trust than its administrator has. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "wire.h"

struct user_group {
    struct user_group *next;
    struct quota quota;
    bool in_force;
    uid_t uid;
    uint64_t refusals_seen, oom_kills_seen, short_until_ms;
};

extern struct user_group *user_groups;

struct user_group *quota_find(uint64_t user);
/* Makes the cgroup if need be, and brings its limits up to date. NULL leaves the cause in errno. */
struct user_group *quota_apply(struct quota quota);
/* Moves a child of the guest into its user's v1 cgroups, outside which it would have no limit. */
bool quota_join(uint64_t user);
/* Counts a user's processes that were killed for lack of memory. The count only ever grows. */
uint64_t quota_oom_kills(uint64_t user);
/* Frees what killing does not, if the user's count of `oom_kills` has lately grown. */
void quota_relieve(uint64_t user, uint64_t oom_kills);
