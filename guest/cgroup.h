/* Each command has a cgroup, so that all it started can be found, whatever it does to its process
 * group. Each lies in its user's. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "wire.h"

/* Like fork, with the child in a new cgroup named by id. */
pid_t cgroup_fork(uint64_t id, struct quota quota);
/* Lists up to `most` of a command's processes, and returns how many it listed. */
size_t cgroup_list(uint64_t id, pid_t *pids, size_t most);
/* Signals a command's processes, except for those in `spared_group` unless that is 0. */
void cgroup_signal(uint64_t id, int number, pid_t spared_group);
/* Kills a command's processes, and waits up to two seconds for them, calling `reap` meanwhile. */
void cgroup_kill(uint64_t id, void (*reap)(void));

/* Removes the cgroup if it is empty, and otherwise leaves that to cgroups_sweep. */
void cgroup_release(uint64_t id);
void cgroups_sweep(void);
bool cgroups_exist(void);

/* Counts the forks that a limit has refused this command. The count only ever grows. */
uint64_t cgroup_refused_forks(uint64_t user, uint64_t id);

/* Returns the command with the most processes, of a user or a sandbox that is at its limit and was
 * refused a fork since the last call; otherwise 0. */
uint64_t cgroups_find_fork_hog(void);
