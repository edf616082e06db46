#include "serve.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cgroup.h"
#include "cgroupfs.h"
#include "command.h"
#include "dial.h"
#include "jvm.h"
#include "link.h"
#include "loop.h"
#include "park.h"
#include "sink.h"
#include "size/size.h"
#include "spawn.h"
#include "stop.h"

#define TICK_MS 250

static int child_signals;
static bool reaped_since_tick;

static void on_child_signal(void *unused) {
    struct signalfd_siginfo info;
    if (read(child_signals, &info, sizeof info) < 0) return;
    commands_reap();
    reaped_since_tick = true;
}

/* Does the periodic checks that no descriptor announces. An idle sandbox has no ticks. */
static void tick(void) {
    commands_cull();
    if (reaped_since_tick) cgroups_sweep();
    reaped_since_tick = false;
    link_trim();
    for (struct channel *channel = channels; channel; channel = channel->next) {
        buffer_trim(&channel->log);
        buffer_trim(&channel->input);
    }
}

void serve(int cgroup_fds) {
    /* An applet starts as the guest itself did, by an exec of the same file. */
    applets_are_hidden = prctl(PR_GET_DUMPABLE, 0L, 0L, 0L, 0L) != 1;
    /* Otherwise sandbox root could read our memory and descriptors through /proc. */
    if (prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L) || chdir("/")) die("hide from the sandbox");
    umask(022);
    /* Commands would inherit any other signal that is ignored. */
    for (int number = 1; number < NSIG; number++)
        signal(number, number == SIGPIPE ? SIG_IGN : SIG_DFL);
    sigset_t children;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    sigprocmask(SIG_BLOCK, &children, NULL);
    child_signals = signalfd(-1, &children, SFD_NONBLOCK | SFD_CLOEXEC);
    if (child_signals < 0) die("signalfd");
    cgroupfs_init(LISTENER_FD + 1, cgroup_fds);
    link_init(LISTENER_FD);

    for (uint64_t next_tick = 0;;) {
        if (now_ms() >= next_tick) {
            tick();
            next_tick = now_ms() + TICK_MS;
        }
        park_if_asked();
        uint64_t wake = channels || cgroups_exist() ? next_tick : UINT64_MAX;
        for (struct channel *channel = channels; channel; channel = channel->next) {
            if (channel->port)
                dial_advance(channel);
            else
                command_advance(channel);
            channel_watch(channel);
            if (channel->deadline_ms) wake = MIN(wake, channel->deadline_ms);
            if (command_is_watched(channel)) wake = MIN(wake, channel->settling.next_watch_ms);
            if (channel->phase == SETTLING) wake = MIN(wake, channel->settling.next_look_ms);
        }
        uint64_t next_refresh = size_advance();
        wake = MIN(wake, next_refresh);
        uint64_t next_look = jvms_advance();
        wake = MIN(wake, next_look);
        stop_advance();
        sinks_watch();
        loop_watch(child_signals, POLLIN, on_child_signal, NULL);
        link_watch();
        uint64_t now = now_ms();
        loop_turn(wake == UINT64_MAX ? -1 : wake > now ? (int)(wake - now) : 0);
    }
}
