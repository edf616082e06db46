/* Reads and replaces the small text files that fit a session's /etc to it.
 *
 * Nothing here fails: a sandbox that has broken /etc, or filled its disk, must still boot so that
 * its owner can mend it.
 */
#pragma once
#include "util.h"

/* Returns a file's text until the next call, or NULL for a file that is best left alone. A missing
 * one reads as empty. */
const char *etc_load(const char *path);
/* Replaces the file that was loaded last, if `text` differs from it. */
void etc_store(const char *path, const struct buffer *text);
/* These two replace a file in steps. The draft takes its place only if it is `whole`. */
int etc_open_draft(const char *path);
void etc_close_draft(const char *path, int fd, bool whole);
void append_text(struct buffer *buffer, const char *text);
