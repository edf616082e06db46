/* The life of a channel that is a process. */
#pragma once
#include "channel.h"

void command_start(struct channel *channel, struct cursor payload);
/* Signals a command by its id, since TO_ALL also reaches what a finished command left running. */
void command_signal(uint64_t id, struct signal_request request);
void command_resize(struct channel *channel, struct resize_request size);
/* Ends a command that the host no longer wants. */
void command_abandon(struct channel *channel);
/* Moves a command on as far as it can go, and adds what it waits for to the loop. */
/* Says whether command_advance is due at settling.next_watch_ms. */
bool command_is_watched(const struct channel *channel);
void command_advance(struct channel *channel);

void commands_reap(void);
/* Kills a command that has used up the sandbox's processes. */
void commands_cull(void);
