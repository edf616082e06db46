#include "settle.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "cgroup.h"
#include "process.h"

#define MAX_PROCESSES 256
#define MAX_WATCHED 16
#define LONGEST_PAUSE_MS 25
#define LONGEST_WATCH_PAUSE_MS 5000
/* The most time charged between two looks. A longer gap means a frozen or starved sandbox. */
#define LONGEST_CHARGE_MS 100
/* By the clock, a holder that never gets to run has this many times its patience. */
#define STALL_FACTOR 50
/* More than a daemon is usually given as its input. */
#define MUCH_INPUT 4096
/* For this long after a read, output counts as progress even if it may be a daemon's. */
#define DOUBTFUL_OUTPUT_MS 10000

/* How long each kind of holder is waited for, as the manual states. asleep_ms replaces idle_ms
 * while there is nothing to read. */
static const struct {
    uint64_t idle_ms, asleep_ms, used_ms, bytes;
} patience[] = {
    [DAEMON] = {100, 100, UINT64_MAX, 1 << 20},
    [BACKGROUND_FILTER] = {400, 400, 5000, 4 << 20},
    [SPENT_FILTER] = {2000, 750, 600000, 256 << 20},
    [SHARED_FILTER] = {1500, 1500, 600000, 16 << 20},
    [FINAL_FILTER] = {5000, 2000, 600000, 256 << 20},
};

struct look {
    size_t processes;
    enum holder holder;
    bool active, has_filter, has_spent_filter;
    bool has_final_helper; /* a final filter that is known to be no daemon */
    uint64_t cpu_ms, unread, fingerprint;
};

struct processes {
    struct process *each;
    size_t count;
};

static bool ignores_keyboard(const struct process *process) {
    return process_ignores(process, SIGINT) && process_ignores(process, SIGQUIT);
}

/* POSIX has a shell without job control start whatever ends in & so that it ignores the keyboard.
 * So does a program while it waits in system(), but then its child does not. That alone would not
 * tell, because neither do the children of a bash in the background. */
static bool is_in_background(const struct process *process, struct processes all,
                             const struct child *child) {
    if (process->session != child->session) return true;
    if (!ignores_keyboard(process)) return false;
    if (process->catches_child_signal) return true;
    for (size_t i = 0; i < all.count; i++)
        if (all.each[i].parent == process->pid && !ignores_keyboard(&all.each[i])) return false;
    return true;
}

static bool reads(const struct process *process, ino_t inode) {
    for (size_t i = 0; i < MAX_INPUTS; i++)
        if (process->inputs[i].inode == inode) return true;
    return false;
}

/* Finds what is known of a pipe. A new pipe replaces the one that has gone unseen for longest. */
static struct known_pipe *recall(struct settling *settling, ino_t inode) {
    struct known_pipe *known = settling->pipes;
    for (size_t i = 0; i < COUNT(settling->pipes) && known->inode != inode; i++) {
        struct known_pipe *other = &settling->pipes[i];
        if (other->inode == inode || other->seen_ms < known->seen_ms) known = other;
    }
    if (known->inode != inode) *known = (struct known_pipe){.inode = inode};
    known->seen_ms = now_ms();
    return known;
}

/* Updates what is known of one input of a process. Returns NULL if it is no filter's input, or if
 * an earlier process reads it too. */
static struct known_pipe *learn(struct settling *settling, struct processes all,
                                const struct process *reader, const struct input *input,
                                const struct child *child) {
    if (!input->inode || input->inode == child->input_pipe) return NULL;
    /* Only for an orphan can we tell that the other end is gone. */
    if (input->is_socket && reader->parent != getpid()) return NULL;
    bool in_foreground = true, is_fed = false, is_substituted = false;
    for (const struct process *other = all.each; other < all.each + all.count; other++) {
        /* Input from a sibling, as in `echo y | server &`, does not count as the command's. */
        if (input->is_fifo || other->pid == reader->parent || other->pid == child->pid)
            is_fed |= other->pipes[1] == input->inode || other->pipes[2] == input->inode;
        if (!reads(other, input->inode)) continue;
        if (other < reader) return NULL;
        in_foreground &= !is_in_background(other, all, child);
        /* Without &, only >(...) leaves a subshell behind. */
        is_substituted |=
            other->is_subshell && other->parent == getpid() && other->group == child->pid;
    }
    /* A job that has just been forked has yet to look like one. */
    bool surely_in_foreground = in_foreground && !reader->active;
    is_substituted &= surely_in_foreground;
    struct known_pipe *known = recall(settling, input->inode);
    /* A launcher may have read a pipe that its daemon then inherits. */
    if (known->reader != reader->pid && !settling->began_ms)
        *known = (struct known_pipe){.inode = known->inode, .seen_ms = known->seen_ms};
    known->reader = reader->pid;
    known->is_main_input = input == reader->inputs || input->is_fifo;
    known->stays_in_foreground |= surely_in_foreground;
    /* With a FIFO, & is the only way to start a helper. */
    known->in_foreground = known->stays_in_foreground || in_foreground || input->is_fifo;
    /* A command that has printed did not send all of its output to this pipe. */
    known->seems_inherited = input->is_older || input->is_socket ||
                             (!input->is_fifo && settling->first_bytes > settling->silent_bytes);
    known->had_input |= input->unread > 0;
    known->has_helper |=
        is_fed || is_substituted || (known->unread > MUCH_INPUT && input->unread < known->unread);
    known->unread = input->unread;
    return known;
}

static void add_filter(struct look *look, const struct known_pipe *known, bool is_last,
                       uint64_t unread) {
    look->has_filter = true;
    if (!unread && !is_last) return;
    bool spent = known->seems_inherited && !known->has_helper && !known->had_input;
    enum holder holder = !known->in_foreground ? BACKGROUND_FILTER
                         : !is_last            ? SHARED_FILTER
                         : spent               ? SPENT_FILTER
                                               : FINAL_FILTER;
    look->has_spent_filter |= holder == SPENT_FILTER;
    /* A job's input says nothing of a helper's progress. */
    if (holder > BACKGROUND_FILTER && look->holder <= BACKGROUND_FILTER) look->unread = 0;
    if (holder > BACKGROUND_FILTER || look->holder <= BACKGROUND_FILTER) look->unread += unread;
    look->holder = MAX(look->holder, holder);
}

static void look_at_inputs(struct look *look, struct settling *settling, struct processes all,
                           const struct process *reader, const struct child *child) {
    for (const struct input *input = reader->inputs; input < reader->inputs + MAX_INPUTS; input++) {
        const struct known_pipe *known = learn(settling, all, reader, input, child);
        if (!known) continue;
        add_filter(look, known, input->is_last || input->is_socket, input->unread);
        look->has_final_helper |= input->is_last && known->in_foreground && known->has_helper;
    }
    /* sort closes its input before it writes anything. */
    for (size_t i = 0; i < COUNT(settling->pipes); i++) {
        const struct known_pipe *known = &settling->pipes[i];
        if (known->reader == reader->pid && known->is_main_input &&
            (known->has_helper || known->had_input) && !reads(reader, known->inode))
            add_filter(look, known, true, 0);
    }
}

static struct look look_at(struct settling *settling, uint64_t id, const struct child *child,
                           size_t most) {
    static pid_t pids[MAX_PROCESSES];
    static struct process each[MAX_PROCESSES];
    struct look look = {0};
    struct processes all = {each, 0};
    for (size_t i = 0, listed = cgroup_list(id, pids, most); i < listed; i++) {
        if (pids[i] == child->keeper) continue;
        look.processes++;
        look.fingerprint += (uint64_t)pids[i];
        if (!process_read(pids[i], &each[all.count])) continue;
        look.active |= each[all.count].active;
        look.cpu_ms += each[all.count++].cpu_ms;
    }
    for (size_t i = 0; i < all.count; i++) look_at_inputs(&look, settling, all, &each[i], child);
    return look;
}

void watch_pipes(struct settling *settling, uint64_t id, const struct child *child,
                 uint64_t started_ms) {
    if (now_ms() < settling->next_watch_ms) return;
    if (cgroup_list(id, (pid_t[2]){0}, 2) > 1) look_at(settling, id, child, MAX_WATCHED);
    uint64_t now = now_ms();
    settling->next_watch_ms = now + MIN(1 + (now - started_ms) / 4, LONGEST_WATCH_PAUSE_MS);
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
static void note_progress(struct settling *settling, const struct look *look, uint64_t bytes) {
    uint64_t read = excess(settling->unread, look->unread);
    bool progressed = read && (settling->owed || look->holder == FINAL_FILTER);
    bool has_ended = look->holder == FINAL_FILTER || look->has_spent_filter;
    if (progressed) settling->used_at_read_ms = settling->used_ms;
    bool read_lately = settling->used_ms - settling->used_at_read_ms < DOUBTFUL_OUTPUT_MS;
    if (look->has_final_helper || (has_ended && read_lately))
        progressed |= bytes != settling->bytes;
    settling->bytes = bytes;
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
    bool sleeps = !look->active && !look->unread;
    uint64_t most_idle_ms = sleeps ? patience[holder].asleep_ms : patience[holder].idle_ms;
    return settling->idle_ms < most_idle_ms &&
           settling->stalled_ms < STALL_FACTOR * patience[holder].idle_ms &&
           settling->used_ms < patience[settling->strongest].used_ms &&
           bytes - settling->first_bytes < patience[holder].bytes;
}

bool is_settled(struct settling *settling, uint64_t id, const struct child *child, uint64_t bytes) {
    uint64_t start = now_ms();
    if (start < settling->next_look_ms) return false;
    if (!settling->began_ms) settling->first_bytes = bytes;
    struct look look = look_at(settling, id, child, MAX_PROCESSES);
    if (!look.processes) return true;
    bool held_back = output_waits(child);
    if (settling->began_ms)
        charge(settling, &look, held_back);
    else
        settling->began_ms = start;
    note_progress(settling, &look, bytes);

    /* A filter that has just read the last of what it owes still has to write it. */
    enum holder holder = look.holder;
    if (holder <= SHARED_FILTER && !settling->owed && look.has_filter && settling->strongest)
        holder = look.has_spent_filter ? SPENT_FILTER : BACKGROUND_FILTER;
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
