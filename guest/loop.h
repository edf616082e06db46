/* One turn of the event loop: each part says what it waits for, then the handlers run. */
#pragma once

typedef void handler(void *subject);

/* Handlers must tolerate a descriptor that an earlier handler of the same turn closed. */
void loop_watch(int fd, short events, handler *on_ready, void *subject);
/* Has the next turn wait a tenth of a millisecond at most. */
void loop_wait_only_a_moment(void);
/* Waits at most timeout_ms (for ever if negative), runs handlers in the order they were added,
 * and forgets them. */
void loop_turn(int timeout_ms);
