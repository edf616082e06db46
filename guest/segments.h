/* Frees System V shared memory when memory has run out.
 *
 * A segment outlives its maker, so the kernel frees nothing by killing that. Enough of them would
 * have every later command killed too, even the one that came to remove them.
 */
#pragma once
#include <stdint.h>
#include <sys/types.h>

#define ANY_MAKER ((uid_t) - 1)

/* Removes the largest of `maker`'s segments that no process has attached, until those that remain
 * hold at most a quarter of `limit_bytes`. */
void segments_reclaim(uid_t maker, uint64_t limit_bytes);
