/* The life of a channel that is a connection to a port on the sandbox's loopback. */
#pragma once
#include "channel.h"

void dial_start(struct channel *channel, uint16_t port);
/* Moves a connection on as far as it can go, and adds what it waits for to the loop. */
void dial_advance(struct channel *channel);
