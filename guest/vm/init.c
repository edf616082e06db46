/* The machine's control port. A request is a line, `ID VERB ARGUMENTS`; its answer is `ID ERRNO
 * STEP`, with 0 for success. src/pinfold/host/engines/microvm/control.py is the other end. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../util.h"
#include "vm.h"

#define ABSENT_HOST_NAP_US 50000
#define TIMER_CHECK_US 10000
#define SCHEDULE_RESET_ON_FORK 0x40000000

static int control, stream;

/* The clock stands still while QEMU is paused. It is never put back, as the news may be late. */
static const char *catch_up(uint64_t time_ns) {
    struct timespec own, host = {(time_t)(time_ns / 1000000000), (long)(time_ns % 1000000000)};
    clock_gettime(CLOCK_REALTIME, &own);
    bool behind = (uint64_t)own.tv_sec * 1000000000 + (uint64_t)own.tv_nsec < time_ns;
    return behind && clock_settime(CLOCK_REALTIME, &host) ? "set the clock" : NULL;
}

/* The disk goes first, as a write that is under way may need another process in order to finish. */
static const char *hold(void) {
    const char *failed = sandbox_freeze(true);
    if (failed || (failed = hold_processes())) return failed;
    if ((failed = sandbox_flush_drives())) return failed;
    shrink_memory();
    return NULL;
}

/* Undoes `freeze` and `hold`, so that a new server need not know which the last one was in. */
static const char *thaw(void) {
    release_processes();
    return sandbox_freeze(false);
}

static const char *carry_out(const char *verb, const char *arguments) {
    char hostname[HOST_NAME_MAX + 1];
    struct start_request start;
    unsigned drive, read_only, most_cached;
    int path_at;
    /* A ping may carry the host's time. */
    if (!strcmp(verb, "ping")) return catch_up(strtoull(arguments, NULL, 10));
    if (!strcmp(verb, "sleep")) return usleep(TIMER_CHECK_US) ? "sleep" : NULL;
    if (!strcmp(verb, "link")) return relay_restart(stream, arguments);
    if (!strcmp(verb, "freeze")) return sandbox_freeze(true);
    if (!strcmp(verb, "hold")) return hold();
    if (!strcmp(verb, "thaw")) return thaw();
    if (!strcmp(verb, "halt")) return sandbox_halt();
    if (!strcmp(verb, "start") &&
        sscanf(arguments, "%" SCNu64 " %" SCNu64 " %" SCNu64 " %" SCNu64 " %128s %u",
               &start.time_ns, &start.memory_bytes, &start.processes, &start.disk_bytes, start.seed,
               &start.for_build) == 6)
        return sandbox_start(&start);
    if (!strcmp(verb, "renew") &&
        sscanf(arguments, "%" SCNu64 " %" SCNu64 " %" SCNu64 " %128s %64s", &start.time_ns,
               &start.memory_bytes, &start.processes, start.seed, hostname) == 5)
        return sandbox_renew(&start, hostname);
    if (!strcmp(verb, "attach") &&
        sscanf(arguments, "%u %u %u %n", &drive, &read_only, &most_cached, &path_at) == 3) {
        if (!drive && !start_forgetting(most_cached)) return "watch the drives";
        return sandbox_attach(drive, read_only, arguments + path_at);
    }
    errno = EINVAL;
    return "understand the request";
}

static void answer(const char *line) {
    char id[24], verb[16], reply[160];
    int arguments_at;
    if (sscanf(line, "%23s %15s %n", id, verb, &arguments_at) != 2) return;
    const char *failed = carry_out(verb, line + arguments_at);
    int length =
        snprintf(reply, sizeof reply, "%s %d %s\n", id, failed ? errno : 0, failed ? failed : "");
    write_all(control, reply, (size_t)length);
}

static void receive(void) {
    static char text[PATH_MAX];
    static size_t length;
    ssize_t count = read(control, text + length, sizeof text - length);
    /* A port cannot wait for its host to come back. */
    if (count <= 0) {
        length = 0;
        usleep(ABSENT_HOST_NAP_US);
        return;
    }
    length += (size_t)count;
    for (char *end; (end = memchr(text, '\n', length));) {
        *end++ = 0;
        answer(text);
        length -= (size_t)(end - text);
        memmove(text, end, length);
    }
}

void run_machine(void) {
    boot_machine();
    stream = open_port("stream");
    control = open_port("control");
    /* However busy the sandbox is, the host must hear that the machine is alive. */
    syscall(SYS_sched_setscheduler, 0L, (long)(SCHED_FIFO | SCHEDULE_RESET_ON_FORK),
            &(struct sched_param){.sched_priority = 1});
    for (;;) {
        struct pollfd watched[] = {{control, POLLIN, 0}, {sandbox_watch(), POLLIN, 0}};
        poll(watched, COUNT(watched), -1);
        if (watched[1].revents) {
            sandbox_halt();
            reboot(RB_AUTOBOOT);
        }
        if (watched[0].revents) receive();
    }
}

int measure_counter(void) {
#ifdef __x86_64__
    /* Each reading is the one, of many, with the least time between its two looks at the clock. */
    uint64_t ticks[2] = {0}, at_ns[2] = {0};
    for (int end = 0; end < 2; end++) {
        if (end) usleep(50000);
        for (uint64_t tries = 0, least = UINT64_MAX; tries < 100; tries++) {
            struct timespec now;
            uint64_t before = __builtin_ia32_rdtsc();
            clock_gettime(CLOCK_MONOTONIC_RAW, &now);
            uint64_t took = __builtin_ia32_rdtsc() - before;
            if (took >= least) continue;
            least = took;
            ticks[end] = before + took / 2;
            at_ns[end] = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
        }
    }
    printf("%.0f\n", (double)(ticks[1] - ticks[0]) * 1e6 / (double)(at_ns[1] - at_ns[0]));
    return 0;
#else
    return 1;
#endif
}
