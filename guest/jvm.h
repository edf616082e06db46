/* Notices each JVM that starts, and puts the session's CAs in its JDK's own trust store.
 *
 * conda, SDKMAN and Gradle unpack JDKs anywhere, at any time. A JVM makes the file
 * /tmp/hsperfdata_USER/PID among its first steps, long before it can read that store. The watch is
 * dnotify's, since all sandboxes share one small allowance of inotify instances.
 */
#pragma once
#include <stdint.h>

/* Starts to watch. `cas` is PEM. */
void jvms_trust(const char *cas);
/* Call it in each turn of the loop. Returns when it wants the next turn, as `now_ms` counts. */
uint64_t jvms_advance(void);
/* Closes the watches, which no dump can hold. The next turn makes new ones. */
void jvms_drop_watches(void);

/* For an applet, which has no loop. Visits each place where a JVM that is new may have a store, and
 * returns the milliseconds to pause. SIGIO, which must be blocked, says when to call it again. */
uint64_t jvms_visit_new(void (*visit)(const char *store));
