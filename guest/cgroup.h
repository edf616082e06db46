/* A cgroup for each command, so that all it started can be found, whatever it does to its process
 * group. They live below one that holds the sandbox's limits and leaves the guest outside. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* The first descriptor is the directory that holds the commands' cgroups. With cgroup v1, the
 * second is memory.oom_control and the rest are `tasks` files of other hierarchies. */
void cgroups_init(int first_fd, int count);

/* Like fork, with the child in a new cgroup named by id. */
pid_t cgroup_fork(uint64_t id, uint64_t cookie);
void cgroup_signal(uint64_t id, int number);
/* Returns once its processes are gone, or after two seconds. Calls reap while it waits. */
void cgroup_kill(uint64_t id, void (*reap)(void));

/* Removes the cgroup if it is empty, and otherwise leaves that to cgroups_sweep. */
void cgroup_release(uint64_t id);
void cgroups_sweep(void);
bool cgroups_exist(void);

/* Both only ever grow. */
uint64_t cgroups_oom_kills(void);
uint64_t cgroup_refused_forks(uint64_t id);

/* The command with the most processes, if the sandbox is at its limit and a fork was refused
 * since the last call; otherwise 0. */
uint64_t cgroups_find_fork_hog(void);
