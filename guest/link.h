/* The connection to the host: frames in, frames out. A new connection replaces the old. */
#pragma once
#include <stddef.h>

#include "wire.h"

void link_init(int listener);
/* Ends the connection, and the channels that do not outlive one. */
void link_disconnect(void);
/* Sends a frame that is not an event. It is lost if no host is connected. */
void link_send(enum kind kind, uint64_t channel, uint64_t offset, const void *payload,
               size_t length);
/* Answers a request at once, before the slow part of it is done. The host can go on meanwhile,
 * since the guest takes no later request until then. */
void link_answer(enum kind kind, int error);
/* Sends what the channels have, and adds the link to the loop. Call it after everything else is
 * added: its handlers free channels. */
void link_watch(void);
void link_trim(void);
