/* The byte stream between host and guest. src/pinfold/host/guest/wire.py is its other end.
 *
 * A frame is a header and a payload, little-endian. The host opens channels, each a process or a
 * TCP connection. What happens on a channel is a log of event frames; an event's `offset` is its
 * place in that log, headers included. The guest keeps each event until the host acknowledges it,
 * and stops reading output when too much is kept. So a host that returns can carry on from any
 * offset that it has not acknowledged.
 */
#pragma once
#include <stdint.h>

/* Version 1 had no PREPARE, TERMINATE, exit flags or ENDED. The host still speaks to such a guest.
 */
#define WIRE_VERSION 2
#define MAX_REQUEST_BYTES (4u << 20)
#define MAX_EVENT_BYTES (256u << 10)
#define OUTPUT_WINDOW (1u << 20)
#define INPUT_WINDOW (512u << 10)
#define MAX_CHANNELS 1024
/* The most channels that may stay open only for their daemons' output. One more ends the oldest. */
#define MAX_LINGERING 256

struct header {
    uint32_t kind, length;
    uint64_t channel, offset;
};

enum kind {
    /* From the host. */
    BIND = 1,   /* the hostname. There is no answer, but a failure ends the link */
    SPAWN = 2,  /* struct spawn_request, user, directory, argv, environment, u32 quota's uid */
    DIAL = 3,   /* offset is a TCP port on loopback */
    ATTACH = 4, /* send this channel's events again, from offset */
    ACK = 5,    /* the events before offset are safe with the host */
    INPUT = 6,  /* the bytes of stdin at offset */
    END_INPUT = 7,
    SIGNAL = 8,     /* struct signal_request */
    RESIZE = 9,     /* struct resize_request */
    RELEASE = 10,   /* forget the channel, ending its process if that still runs */
    TERMINATE = 11, /* ask every process to exit; offset is the grace in milliseconds */
    PREPARE = 12,   /* the strings of prepare.h */
    PARK = 13,      /* see park.h. The answer is the end of the link */

    /* From the guest. */
    HELLO = 64,       /* offset is WIRE_VERSION; the ids of the channels that survived */
    INPUT_STATE = 66, /* struct input_state */
    CULLED = 67,      /* what this finished command left running hit the process limit */
    TERMINATED = 68,  /* after TERMINATE: no process is left. Their last events may still follow */
    PREPARED = 69,    /* offset is ENOENT if there is no bundle of CAs to add to */

    /* Events. STARTED or FAILED comes first; FAILED or EXITED comes last, unless it lingers. */
    STARTED = 80,
    FAILED = 81, /* struct failure */
    STDOUT = 82,
    STDERR = 83,
    EXITED = 84, /* struct exit_status; on a connection, the peer has finished sending */
    ENDED = 85,  /* after an exit that lingers: no more output follows */
};

/* Strings follow their struct, each ending in NUL. */

enum spawn_flag {
    SPAWN_DURABLE = 1, /* outlives the host's connection */
    SPAWN_STDIN = 2,
    SPAWN_PTY = 4,
    SPAWN_APPLET = 8, /* argv is for the guest's own program */
    SPAWN_CONFINED =
        16, /* gains no privilege, sees no other user's processes, has its own TMPDIR */
    /* never blocks on output while no host is attached, and lingers until its last process ends */
    SPAWN_SERVICE = 32,
};

struct resize_request {
    uint16_t cols, rows;
};

#define ADMINISTRATOR 0

/* Limits that all of a user's processes share. Each is 0 for none. */
struct quota {
    uint64_t user; /* any number that stands for it */
    uint64_t memory_bytes;
    uint32_t cpu_us; /* of each 100 ms */
    uint32_t processes;
};

struct spawn_request {
    uint32_t flags, argc, envc;
    struct resize_request size;
    uint64_t timeout_ms; /* 0 for none */
    struct quota quota;
};

/* TO_OTHERS is all that a command started, less its process group. */
enum signal_scope { TO_PROCESS, TO_GROUP, TO_ALL, TO_OTHERS };

struct signal_request {
    uint32_t number, scope;
};

struct input_state {
    uint64_t received, consumed, closed;
};

enum stage { STAGE_RESOURCES, STAGE_USER, STAGE_DIRECTORY, STAGE_EXEC, STAGE_CONNECT };

struct failure {
    uint32_t stage, error;
};

enum exit_reason { REASON_NONE, REASON_TIMEOUT, REASON_MEMORY, REASON_PROCESSES };

enum exit_flag {
    EXIT_LAST = 1,    /* no process was left in the sandbox */
    EXIT_LINGERS = 2, /* what it left running holds its output, so more may follow */
};

struct exit_status {
    uint32_t code;
    uint16_t reason, flags;
    uint64_t duration_ms;
};

/* The file applets speak in entries: this, the name, the link's target, then any content. */
struct entry {
    uint32_t mode; /* as in struct stat; 0 ends an upload. A file with a target is a hard link */
    uint32_t uid, gid, name_length, target_length, flags;
    uint64_t size;
    int64_t mtime_ns; /* in an upload, 0 means now */
};

enum entry_flag { ENTRY_KEEP_MODE = 1 /* a file that exists keeps its permissions */ };

/* NONE comes first, once the watch is in place, and again whenever it has been quiet a while. */
enum change_kind {
    CHANGE_NONE,
    CHANGE_CREATED,
    CHANGE_MODIFIED,
    CHANGE_REMOVED,
    CHANGE_RENAMED,
    CHANGE_OVERFLOW
};

/* A watch speaks in changes: this, the path, then the path before a rename. */
struct change {
    uint8_t kind, is_directory;
    uint16_t path_length, old_path_length;
};
