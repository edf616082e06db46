/* Asking every process of the sandbox to exit, in an order that lets each save its work. */
#pragma once
#include <stdint.h>

/* Returns once only the caller and the first process are left, or the grace has passed. It takes
 * a process of its own, as root. */
void terminate_all(uint64_t grace_ms);
