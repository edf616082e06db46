/* Marks each process of a pausable container that confines itself in a way that no dump can hold.
 *
 * Linux shows nobody which processes are under Landlock, or have refused themselves executable
 * memory. So those calls are referred to the guest, which first lowers the caller's hard limit on
 * file locks. The kernel ignores that limit. Like the confinement, it passes to every descendant
 * and cannot be lifted. The host refuses a dump while a process has it. */
#pragma once
#include "referral.h"

/* Lets the call go on once its caller is marked, and otherwise has it fail. */
void mark_and_allow(int calls, struct referral call);
