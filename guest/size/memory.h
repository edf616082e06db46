/* Reports in /proc/meminfo the memory of the cgroup that holds the commands. */
#pragma once
#include <stdint.h>

/* In KiB, as of the last refresh. */
struct memory {
    uint64_t total, free, shared;
};

extern struct memory memory;

/* `busy_ms` is the processor time that the sandbox has used. */
void memory_refresh(uint64_t now, uint64_t busy_ms);
