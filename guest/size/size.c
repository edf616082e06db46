#include "size.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>

#include "../cgroup.h"
#include "../loop.h"
#include "../mark.h"
#include "load.h"
#include "memory.h"
#include "processors.h"
#include "reports.h"
#include "sysinfo.h"

/* The pause between refreshes is this share of the time for which the sandbox has been quiet. */
#define QUIET_PER_PAUSE 50
#define SHORTEST_PAUSE_MS 20
#define LONGEST_PAUSE_MS 200
/* A sandbox is quiet while it uses less of a processor, and its memory moves by less. */
#define QUIET_PERCENT 10
#define QUIET_KIB 1024
/* Processor time may come in whole ticks, and the refreshes themselves add up to one. */
#define TICK_MS 10
/* An answer that took this long may have held up a freeze: see host/cgroups/tree.py. No call is
 * taken for as long again, so that the next freeze does not find the guest in another answer. */
#define SLOW_ANSWER_MS 50
#define LONGEST_REST_MS 1000

static bool enabled;
static int referrals = -1;
static uint64_t refreshed_ms, quiet_since_ms, rests_until_ms;

void size_init(int first_fd) {
    enabled = !fcntl(first_fd, F_SETFD, FD_CLOEXEC);
    if (!enabled) return;
    reports_init(first_fd);
    if (!fcntl(first_fd + 1, F_SETFD, FD_CLOEXEC)) referrals = first_fd + 1;
}

static void refresh(void) {
    uint64_t now = now_ms(), busy_before = processors_busy_ms(), free_before = memory.free;
    processors_refresh(now);
    memory_refresh(now, processors_busy_ms());
    load_refresh(now, processors_busy_ms());
    uint64_t quiet_use_ms = TICK_MS + (now - refreshed_ms) * QUIET_PERCENT / 100;
    bool computes = processors_busy_ms() - busy_before > quiet_use_ms;
    bool allocates = MAX(memory.free, free_before) - MIN(memory.free, free_before) > QUIET_KIB;
    if (computes || allocates) quiet_since_ms = now;
    refreshed_ms = now;
}

void size_expect_change(void) {
    quiet_since_ms = now_ms();
}

void size_refresh(void) {
    if (enabled) refresh();
    size_expect_change();
}

static void on_referral(void *unused) {
    uint64_t began_ms = now_ms();
    /* Until the call is taken a signal can interrupt it, and C libraries do not check for that. */
    struct referral call;
    if (!referral_take(referrals, &call)) return;
    if (call.number != SYS_sysinfo) {
        mark_and_allow(referrals, call);
        return;
    }
    if (now_ms() >= refreshed_ms + SHORTEST_PAUSE_MS) refresh();
    sysinfo_answer(referrals, call);
    uint64_t now = now_ms(), took_ms = now - began_ms;
    if (took_ms >= SLOW_ANSWER_MS) rests_until_ms = now + MIN(took_ms, LONGEST_REST_MS);
}

static uint64_t pause_ms(void) {
    uint64_t quiet_ms = refreshed_ms - MIN(quiet_since_ms, refreshed_ms);
    return MIN(MAX(quiet_ms / QUIET_PER_PAUSE, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS);
}

static uint64_t refresh_if_due(void) {
    /* With no process, nobody could read the files. */
    if (!enabled || !cgroups_exist()) return UINT64_MAX;
    if (now_ms() >= refreshed_ms + pause_ms()) refresh();
    return pause_ms() < LONGEST_PAUSE_MS ? refreshed_ms + pause_ms() : UINT64_MAX;
}

uint64_t size_advance(void) {
    uint64_t next_refresh = refresh_if_due();
    if (now_ms() < rests_until_ms) return MIN(next_refresh, rests_until_ms);
    loop_watch(referrals, POLLIN, on_referral, NULL);
    return next_refresh;
}
