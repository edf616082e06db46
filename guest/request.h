/* What each frame from the host does. */
#pragma once
#include "channel.h"

/* Carries out one frame from the host. Returns false if it breaks the protocol. */
bool serve_request(const struct header *header, struct cursor payload);
void release_channel(struct channel *channel);
