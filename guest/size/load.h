/* Reports in /proc/loadavg the load of the sandbox's own threads. Builds compare it with the number
 * of processors, and the host's load would hold them back. */
#pragma once
#include <stdint.h>

/* The averages over 1, 5 and 15 minutes, as of the last refresh. */
extern double load_averages[3];

/* `busy_ms` is the processor time that the sandbox has used. */
void load_refresh(uint64_t now, uint64_t busy_ms);
/* Counts the sandbox's threads, with the guest. */
unsigned load_threads(void);
