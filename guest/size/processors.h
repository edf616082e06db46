/* Reports the processors that the host has tied the guest to, and the time spent on them.
 *
 * They keep the host's numbers, and the others seem unplugged. So these files agree with
 * sched_getaffinity and sched_getcpu, whose answers programs look up in them. */
#pragma once
#include <stdint.h>

void processors_refresh(uint64_t now);
/* Returns the processor time that the sandbox had used at the last refresh. */
uint64_t processors_busy_ms(void);
/* Adds the time so far to what a new cgroup will count. */
void processors_carry_over(void);
