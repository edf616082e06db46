/* The guest of a pausable container parks, so that criu can dump it.
 *
 * It gives up the descriptors that lead to the host, lets criu into its /proc entry, and waits on a
 * socket pair. The other end of that takes the listener's place, where the host fetches it with
 * pidfd_getfd: see host/engines/container/parking.py. One message unparks the guest. It carries
 * descriptors like those that the launcher passed, and a string: a restored container's hostname,
 * or nothing in the container that was dumped.
 *
 * The guest has one capability that no other process of the container can gain. So the kernel lets
 * none of them trace it or open its memory, even while it is parked. */
#pragma once
#include <stdbool.h>

/* `count` is how many descriptors the launcher passed. */
void park_init(int count);
/* Returns false if this guest is not one that may park. */
bool park_soon(void);
/* Call it between turns of the loop. If it parks, it returns once unparked. */
void park_if_asked(void);
