/* The sink takes pipes that daemons still write to, though nobody listens. Closing one would kill
 * the daemon with SIGPIPE at its next log line, so they are read and the bytes dropped. */
#pragma once

/* Takes *fd, and leaves it -1. */
void sink_adopt(int *fd);
void sinks_watch(void);
