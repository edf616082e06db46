/* The loop of a sandbox's first process. */
#pragma once

#define LISTENER_FD 3

/* LISTENER_FD listens for the host, and the descriptors of cgroupfs.h follow it. */
_Noreturn void serve(int cgroup_fds);
