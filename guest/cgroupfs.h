/* The cgroup directories that the host gave the guest. Each holds the sandbox's limits, leaves the
 * guest outside, and has USER/COMMAND below it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* The descriptors come in this order. Cgroup v2 has one for all three. */
enum controller { PIDS, MEMORY, CPU };

void cgroupfs_init(int first_fd, int count);
bool cgroupfs_is_v2(void);
int cgroupfs_directory(enum controller controller);

/* These two build a path, which is valid until the next call of either. */
const char *user_path(uint64_t user, const char *file);
const char *command_path(uint64_t user, uint64_t command, const char *file);

/* Returns the number after `key` in a file, or 0. */
uint64_t cgroupfs_read(enum controller controller, const char *path, const char *key);
bool cgroupfs_write(enum controller controller, const char *path, const char *text);
