/* Answers sysinfo(2), from which C libraries take the size of memory. */
#pragma once

/* Answers one call from the last refresh. `calls` is the seccomp filter's listener, which must be
 * readable. The guest is under that filter too, so it must never make the call itself. */
void sysinfo_answer(int calls);
