/* The first process's part in a graceful stop. It goes on carrying output, so a child of its own
 * sends the signals: see terminate.h. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Begins a stop, unless one is under way: many programs take a second signal for "quit now". */
void stop_begin(uint64_t grace_ms);
bool stop_is_under_way(void);
void stop_note_reaped(pid_t pid);
/* Tells the host once no process is left. */
void stop_advance(void);
bool sandbox_is_empty(void);
