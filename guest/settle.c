#include "settle.h"

#include <signal.h>
#include <sys/ioctl.h>

#include "cgroup.h"
#include "process.h"

#define MAX_PROCESSES 256
#define LONGEST_PAUSE_MS 25
/* Any more between two looks, and the sandbox was frozen or starved, holders and all. */
#define LONGEST_CHARGE_MS 100
/* By the clock, a holder that never gets to run has this many times its patience. */
#define STALL_FACTOR 50
/* For a final filter that has read everything, and sleeps. */
#define FINAL_SLEEP_MS 2000

/* docs/commands.md states these. */
static const struct {
    uint64_t idle_ms, used_ms, bytes;
} patience[] = {
    [DAEMON] = {100, UINT64_MAX, 1 << 20},
    [BACKGROUND_FILTER] = {400, 5000, 4 << 20},
    [SHARED_FILTER] = {1500, 600000, 16 << 20},
    [FINAL_FILTER] = {5000, 600000, 256 << 20},
};

struct look {
    size_t processes;
    enum holder holder;
    bool active, has_filter;
    uint64_t cpu_ms, unread, fingerprint;
};

/* POSIX has a shell without job control start whatever ends in & like this. */
static bool is_in_background(const struct process *process, const struct child *child) {
    return process->session != child->session ||
           (process_ignores(process, SIGINT) && process_ignores(process, SIGQUIT));
}

/* Adds the pipe that each[index] reads, unless an earlier process reads it too. */
static void look_at_input(struct look *look, const struct process *each, size_t count, size_t index,
                          const struct child *child) {
    const struct process *reader = &each[index];
    if (!reader->pipes[0] || reader->pipes[0] == child->input_pipe) return;
    bool background = false;
    for (size_t i = 0; i < count; i++) {
        if (each[i].pipes[0] != reader->pipes[0]) continue;
        if (i < index) return;
        background |= is_in_background(&each[i], child);
    }
    look->has_filter = true;
    if (!reader->unread && !reader->input_is_last) return;
    /* With a FIFO, & is the only way to start a helper. */
    enum holder holder = background && !reader->input_is_fifo ? BACKGROUND_FILTER
                         : reader->input_is_last              ? FINAL_FILTER
                                                              : SHARED_FILTER;
    /* A job's input says nothing of a helper's progress. */
    if (holder > BACKGROUND_FILTER && look->holder <= BACKGROUND_FILTER) look->unread = 0;
    if (holder > BACKGROUND_FILTER || look->holder <= BACKGROUND_FILTER)
        look->unread += reader->unread;
    look->holder = MAX(look->holder, holder);
}

static struct look look_at(uint64_t id, const struct child *child) {
    static pid_t pids[MAX_PROCESSES];
    static struct process each[MAX_PROCESSES];
    struct look look = {0};
    size_t count = 0;
    for (size_t i = 0, listed = cgroup_list(id, pids, COUNT(pids)); i < listed; i++) {
        if (pids[i] == child->keeper) continue;
        look.processes++;
        look.fingerprint += (uint64_t)pids[i];
        if (!process_read(pids[i], &each[count])) continue;
        look.active |= each[count].active;
        look.cpu_ms += each[count++].cpu_ms;
    }
    for (size_t i = 0; i < count; i++) look_at_input(&look, each, count, i, child);
    return look;
}

static bool output_waits(const struct child *child) {
    int waiting[2] = {0};
    for (int stream = 0; stream < 2; stream++)
        ioctl(child->output[stream], FIONREAD, &waiting[stream]);
    return waiting[0] || waiting[1];
}

static uint64_t excess(uint64_t value, uint64_t over) {
    return value > over ? value - over : 0;
}

/* What a daemon adds to a filter's input is not owed, and reading that is no progress. */
static void note_progress(struct settling *settling, const struct look *look) {
    uint64_t read = excess(settling->unread, look->unread);
    bool progressed = read && (settling->owed || look->holder == FINAL_FILTER);
    settling->owed = MIN(excess(settling->owed, read), look->unread);
    settling->unread = look->unread;
    if (look->holder > settling->strongest) {
        settling->strongest = look->holder;
        settling->owed = look->unread;
        progressed = true;
    }
    if (progressed) settling->idle_ms = settling->stalled_ms = 0;
}

static void charge(struct settling *settling, const struct look *look, bool held_back) {
    uint64_t passed = MIN(now_ms() - settling->looked_ms, LONGEST_CHARGE_MS);
    uint64_t used = look->active || held_back ? excess(look->cpu_ms, settling->cpu_ms) : passed;
    settling->used_ms += used;
    settling->idle_ms += used;
    if (!held_back) settling->stalled_ms += passed;
}

static bool has_patience(const struct settling *settling, const struct look *look,
                         enum holder holder, uint64_t bytes) {
    bool sleeps = holder == FINAL_FILTER && !look->active && !look->unread;
    uint64_t most_idle_ms = sleeps ? FINAL_SLEEP_MS : patience[holder].idle_ms;
    return settling->idle_ms < most_idle_ms &&
           settling->stalled_ms < STALL_FACTOR * patience[holder].idle_ms &&
           settling->used_ms < patience[settling->strongest].used_ms &&
           bytes - settling->first_bytes < patience[holder].bytes;
}

bool is_settled(struct settling *settling, uint64_t id, const struct child *child, uint64_t bytes) {
    uint64_t start = now_ms();
    if (start < settling->next_look_ms) return false;
    struct look look = look_at(id, child);
    if (!look.processes) return true;
    bool held_back = output_waits(child);
    if (settling->began_ms) {
        charge(settling, &look, held_back);
    } else {
        settling->began_ms = start;
        settling->first_bytes = bytes;
    }
    note_progress(settling, &look);

    /* A filter that has just read the last of what it owes still has to write it. */
    enum holder holder = look.holder;
    if (holder <= SHARED_FILTER && !settling->owed && look.has_filter && settling->strongest)
        holder = BACKGROUND_FILTER;
    look.active |= held_back;
    /* A look is not one instant, so it takes two that are alike to know that all are asleep. */
    bool quiet = holder == DAEMON && !look.active;
    uint64_t fingerprint = quiet ? look.fingerprint + look.cpu_ms + bytes : 0;
    if (quiet && fingerprint == settling->fingerprint) return true;

    settling->fingerprint = fingerprint;
    settling->cpu_ms = look.cpu_ms;
    uint64_t now = settling->looked_ms = now_ms();
    uint64_t pause = MIN(1 + (now - settling->began_ms) / 8, LONGEST_PAUSE_MS);
    settling->next_look_ms = now + MAX(pause, MIN(4 * (now - start), LONGEST_CHARGE_MS));
    return !has_patience(settling, &look, holder, bytes);
}
