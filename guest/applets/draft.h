/* A draft is a file or link that takes its place all at once, and that no snapshot sees before.
 *
 * A file's content arrives without a name. Linux cannot put such a file in another's place, so it
 * then has a temporary name for a moment, during which signals wait. Before it freezes or kills the
 * sandbox the host sends USR1. The applet answers with a byte on stdout, and pauses until USR2.
 */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define DRAFT_PREFIX ".pinfold-upload-"

/* Gives a file that has all its content its owner, mode and time, and syncs it if need be. */
typedef void finisher(int fd);

void drafts_init(void);
/* Opens a file without a name beside `path`. Returns -1 if that directory takes no new files. */
int draft_open(const char *path, uint64_t size);
/* These two put a file or a link in place at `path`. The first closes `fd`. */
void draft_publish(int fd, const char *path, finisher *finish);
void draft_publish_link(const char *path, const char *target, bool symbolic);
/* Writes a draft into the file at `path` itself, and closes `fd`. */
void draft_overwrite(int fd, const char *path, finisher *finish);
