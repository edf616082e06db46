/* A cgroup for each user, with that user's limits. They lie within the sandbox's own, so they need
 * no more trust than its administrator has. */
#pragma once
#include <stdbool.h>

#include "wire.h"

struct user_group {
    struct user_group *next;
    struct quota quota;
    bool in_force;
    uint64_t refusals_seen;
};

extern struct user_group *user_groups;

/* Makes the cgroup if need be, and brings its limits up to date. NULL leaves the cause in errno. */
struct user_group *quota_apply(struct quota quota);
/* For a child of the guest, under cgroup v1. Outside these it would be outside every limit. */
bool quota_join(uint64_t user);
/* Only ever grows. */
uint64_t quota_oom_kills(uint64_t user);
