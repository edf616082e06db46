/* The guest as the first process of a virtual machine.
 *
 * It stays in the initial filesystem and answers the host on a serial port of its own. On `start`
 * it runs the ordinary guest in a new PID and mount namespace, on the sandbox's root, and carries
 * that guest's byte stream over a second port.
 */
#pragma once

#define SESSION_DISK "/dev/vdc"
#define OWN_ADDRESS 0xC612000E /* 198.18.0.14, as in host/engines/microvm/qemu.py */
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

_Noreturn void run_machine(void);
/* On the host: prints how many thousand times a second the processor's time stamp counter ticks. */
int measure_counter(void);

/* boot.c: all that is the same for every session, and so can be saved in a template. */
void boot_machine(void);
int open_port(const char *name);

/* sandbox.c. Each returns NULL, or the step that failed with the cause in errno. */
struct start_request {
    uint64_t time_ns, memory_bytes, processes, disk_bytes;
    char seed[129];
    unsigned for_build;
};
const char *sandbox_start(const struct start_request *request);
/* Makes a restored machine its own. Its disk is thawed, and its processes stay held. */
const char *sandbox_renew(const struct start_request *request, char *hostname);
const char *sandbox_attach(unsigned drive, bool read_only, const char *path);
const char *sandbox_flush_drives(void);
const char *sandbox_freeze(bool frozen);
/* Kills every process of the sandbox, and leaves its disk clean. */
const char *sandbox_halt(void);
/* Returns a descriptor that is readable once the sandbox's first process has died, or else -1. */
int sandbox_watch(void);
/* Opens a connection to the sandbox's first process, or -1. */
int sandbox_connect(void);

/* holding.c. */
const char *hold_processes(void);
void release_processes(void);

/* shrinking.c. Drops the caches, and clears the memory that the sandbox has freed. */
void shrink_memory(void);

/* connections.c. */
void break_outward_connections(void);

/* forgetting.c. From now on, the kernel remembers only about so many files of the drives. */
bool start_forgetting(unsigned most_files);

/* rehearsal.c. Warms up an emulated kernel by going through the steps of a command. */
void start_rehearsal(void);

/* relay.c. Drops the host's earlier connection, and all that the port holds before `marker`. */
const char *relay_restart(int port, const char *marker);

/* root.c: for the child that becomes the sandbox's first process. A build has no `machine_id`, and
 * its root gets nothing but /dev, /proc and /sys. */
const char *enter_root(const char *machine_id);
