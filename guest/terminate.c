/* Each process is told to exit once, and what starts afterwards, such as a trap's helper, never.
 * Two kinds are told late, because their exit would kill a process that is still saving:
 *
 * - A filter, such as tee, while a program that handles TERM writes to it. That would get SIGPIPE.
 *   One that handles TERM too may have work of its own to save, or may just die, as any program in
 *   Go or Node does. So it is spared for half of the grace at most.
 * - A terminal's shell, while its jobs run. They would get SIGHUP. It stays stopped until then, so
 *   that it does not go on to its next command.
 */
#include "terminate.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "process.h"
#include "util.h"

#define LONGEST_NAP_MS 20
/* How long a filter has to exit by itself, once its writers are gone and it reads no more. */
#define FILTER_PATIENCE_MS 1000

struct target {
    struct process process;
    bool untold;
    bool fed;                 /* what writes to its stdin will outlive TERM */
    bool due;                 /* it, or an ancestor, handles TERM and can be spared no longer */
    uint64_t spared_until_ms; /* 0 unless it is a filter, or a filter's child */
};

struct targets {
    struct target *each;
    size_t count;
};

static void spare(struct target *filter) {
    filter->spared_until_ms = now_ms() + FILTER_PATIENCE_MS;
}

static int by_age(const void *one, const void *other) {
    const struct process *a = one, *b = other;
    if (a->started != b->started) return a->started < b->started ? -1 : 1;
    return a->pid - b->pid;
}

/* Lists the sandbox's other processes, oldest first. The caller frees `each`. */
static struct targets list_targets(void) {
    struct buffer found = {0};
    DIR *proc = opendir("/proc");
    if (!proc) die("list the processes");
    for (struct dirent *entry; (entry = readdir(proc));) {
        struct target target = {0};
        pid_t pid = atoi(entry->d_name);
        if (pid > 1 && pid != getpid() && process_read(pid, &target.process))
            buffer_append(&found, &target, sizeof target);
    }
    closedir(proc);
    struct targets all = {(void *)found.data, found.length / sizeof(struct target)};
    if (all.count) qsort(all.each, all.count, sizeof *all.each, by_age);
    return all;
}

static const struct target *parent_of(const struct target *target, struct targets all) {
    for (size_t i = (size_t)(target - all.each); i--;)
        if (all.each[i].process.pid == target->process.parent) return &all.each[i];
    return NULL;
}

/* Lists the processes afresh, keeping what was known of them. It frees `earlier`. */
static struct targets list_again(struct targets earlier, bool after_first_stop) {
    struct targets all = list_targets();
    for (struct target *target = all.each; target < all.each + all.count; target++) {
        const struct target *known =
            bsearch(target, earlier.each, earlier.count, sizeof *target, by_age);
        if (known) {
            bool reads = known->process.inputs[0].unread != target->process.inputs[0].unread;
            target->untold = known->untold;
            target->due = known->due;
            target->spared_until_ms = known->spared_until_ms;
            if (reads && known->spared_until_ms) spare(target);
            continue;
        }
        const struct target *parent = parent_of(target, all);
        /* A fork that was under way when all were stopped yields a child that is stopped too. */
        target->untold =
            (parent && parent->untold) || (after_first_stop && target->process.state == 'T');
    }
    free(earlier.each);
    return all;
}

/* Shells with job control ignore TTOU. Some have a handler for TERM, which does nothing. */
static bool is_interactive(const struct process *process) {
    return process->on_terminal &&
           (process_ignores(process, SIGTTOU) || process_ignores(process, SIGTERM));
}

static bool would_hang_up(const struct process *process) {
    bool leads = process->on_terminal && process->pid == process->session;
    return (process->on_terminal && process_ignores(process, SIGTTOU) &&
            process_handles(process, SIGCHLD)) ||
           (leads && !process_handles(process, SIGTERM));
}

static bool has_jobs(const struct target *shell, struct targets all) {
    for (const struct target *later = shell + 1; later < all.each + all.count; later++)
        if (later->process.session == shell->process.session) return true;
    return false;
}

static bool feeds(const struct target *writer, const struct target *reader) {
    const struct process *process = &writer->process;
    ino_t input = reader->process.pipes[0];
    return writer != reader && (process->pipes[1] == input || process->pipes[2] == input) &&
           (!writer->untold || writer->fed ||
            (process_handles(process, SIGTERM) && !would_hang_up(process)));
}

/* The reader of a program that simply dies is not spared: it would take half an input for all. */
static void spare_filters(struct targets all) {
    for (bool again = true; again;) {
        again = false;
        for (struct target *reader = all.each; reader < all.each + all.count; reader++) {
            if (!reader->untold) continue;
            for (size_t i = 0; i < all.count && reader->process.pipes[0] && !reader->fed; i++)
                again |= reader->fed = feeds(&all.each[i], reader);
            const struct target *parent = parent_of(reader, all);
            if (parent && parent->untold && parent->spared_until_ms)
                reader->spared_until_ms = MAX(reader->spared_until_ms, parent->spared_until_ms);
            if (reader->fed) spare(reader);
        }
    }
}

/* Stops sparing those that handle TERM, and their children: a shell runs no trap as it waits. */
static void mark_due(struct targets all) {
    for (struct target *target = all.each; target < all.each + all.count; target++) {
        if (!target->untold || !target->spared_until_ms) continue;
        const struct target *parent = parent_of(target, all);
        target->due |= process_handles(&target->process, SIGTERM) || (parent && parent->due);
    }
}

/* Signals a process. On a terminal it gets TERM or HUP as it expects: the other would kill it. */
static void tell(struct target *target) {
    const struct process *process = &target->process;
    bool takes_term = process_handles(process, SIGTERM);
    bool takes_hup = process->on_terminal && process_handles(process, SIGHUP);
    bool deaf = is_interactive(process) && (takes_hup || !takes_term);
    if (deaf || (takes_hup && !takes_term)) kill(process->pid, SIGHUP);
    if (takes_term || !takes_hup) kill(process->pid, SIGTERM);
    target->untold = false;
}

/* Near the end of the grace, whoever can still act on a signal gets it. */
static void call_last(struct targets all) {
    for (struct target *target = all.each; target < all.each + all.count; target++) {
        const struct process *process = &target->process;
        if (process->on_terminal && process_handles(process, SIGHUP))
            kill(process->pid, SIGHUP);
        else if (target->untold && process_handles(process, SIGTERM))
            kill(process->pid, SIGTERM);
        else
            continue;
        target->untold = false;
    }
}

/* Signals those whose turn it is, but only while all are stopped. True if one waits for that. */
static bool advance(struct targets all, bool all_stopped) {
    spare_filters(all);
    uint64_t now = now_ms();
    bool waiting = false;
    for (struct target *target = all.each; target < all.each + all.count; target++) {
        if (!target->untold || (now < target->spared_until_ms && !target->due)) continue;
        if (would_hang_up(&target->process) && has_jobs(target, all)) continue;
        if (all_stopped) tell(target);
        waiting |= target->untold;
    }
    /* Children first, so that no parent finds one stopped. */
    for (size_t i = all.count; i--;) {
        const struct process *process = &all.each[i].process;
        bool held = all.each[i].untold && !all.each[i].spared_until_ms;
        if (!held && (all_stopped || process->state == 'T')) kill(process->pid, SIGCONT);
    }
    return waiting;
}

void terminate_all(uint64_t grace_ms) {
    uint64_t began = now_ms(), last_call = began + grace_ms / 5 * 4;
    /* Linux signals them all in one step, so none forks or sees another die before it is told. */
    kill(-1, SIGSTOP);
    struct targets all = list_targets();
    for (size_t i = 0; i < all.count; i++) all.each[i].untold = true;
    for (bool stopped = true, stopped_again = false; all.count && now_ms() - began < grace_ms;) {
        stopped = advance(all, stopped);
        usleep((useconds_t)MIN(1 + (now_ms() - began) / 4, LONGEST_NAP_MS) * 1000);
        if (stopped) kill(-1, SIGSTOP);
        stopped_again |= stopped;
        all = list_again(all, !stopped_again);
        if (now_ms() - began >= grace_ms / 2) mark_due(all);
        if (now_ms() >= last_call) {
            call_last(all);
            last_call = UINT64_MAX;
        }
    }
    free(all.each);
    kill(-1, SIGCONT);
}
