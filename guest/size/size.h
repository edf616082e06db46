/* Has /proc, /sys and sysinfo(2) report a container's own processors and memory.
 *
 * Linux reports the host's. So plain files cover those that programs read, and the guest rewrites
 * them: see host/engines/container/size.py. A reader never waits for anyone, and there is no other
 * process that could die or be frozen. A virtual machine needs none of this. */
#pragma once
#include <stdint.h>

/* `first_fd` is the directory of those files, and the descriptor of referral.h follows it. Call
 * this before anything is opened. Where the launcher passed neither, the other functions do
 * nothing. */
void size_init(int first_fd);
/* Brings the files up to date, and keeps them closely so for a while. */
void size_refresh(void);
/* Keeps the files closely up to date for a while, since a process is about to get work. */
void size_expect_change(void);
/* Takes part in a turn of the loop. Returns when it needs the next, if before the loop's tick. */
uint64_t size_advance(void);
