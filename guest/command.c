#include "command.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include "bind.h"
#include "cgroup.h"
#include "link.h"
#include "loop.h"
#include "quota.h"
#include "sink.h"
#include "stop.h"

/* How much to drain from a PTY, which cannot say what it has. This is more than one can hold. */
#define PTY_DRAIN_BYTES (1u << 20)
/* A fork loop makes orphans as fast as they are reaped, and the loop has other work. */
#define REAP_BATCH 1024
#define PRESSURE_SAMPLE_MS 1000
#define STOP_POLL_MS 10
/* A program that is still loading has no helpers to look at. */
#define FIRST_WATCH_MS 1

void commands_reap(void) {
    int status;
    pid_t pid;
    for (int i = 0; i < REAP_BATCH && (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0; i++) {
        stop_note_reaped(pid);
        for (struct channel *channel = channels; channel; channel = channel->next) {
            if (channel->child.keeper == pid) channel->child.keeper = 0;
            child_learn_pid(&channel->child);
            if (channel->child.pid != pid || channel->reaped) continue;
            int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
            channel->reaped = true;
            channel->exit.code = (uint32_t)code;
            channel->exit.duration_ms = now_ms() - channel->started_ms;
        }
        /* Left over from a full batch, the rest would raise no signal of their own. */
        if (i == REAP_BATCH - 1) raise(SIGCHLD);
    }
}

void commands_cull(void) {
    uint64_t hog = cgroups_find_fork_hog();
    if (!hog) return;
    struct channel *channel = channel_find(hog);
    if (channel && channel->phase < LINGERING)
        channel->exit.reason = REASON_PROCESSES;
    else
        link_send(CULLED, hog, 0, NULL, 0);
    cgroup_kill(hog, commands_reap);
}

static struct pressure check_pressure(const struct channel *channel) {
    uint64_t oom_kills = quota_oom_kills(channel->user);
    quota_relieve(channel->user, oom_kills);
    return (struct pressure){now_ms(), oom_kills, cgroup_refused_forks(channel->user, channel->id)};
}

void command_start(struct channel *channel, struct cursor payload) {
    struct spawn_request request;
    if (!take(&payload, &request, sizeof request) ||
        !(session_is_bound() || request.flags & SPAWN_APPLET)) {
        channel_fail(channel, STAGE_RESOURCES, EINVAL);
        return;
    }
    commands_cull();
    channel->flags = request.flags;
    channel->user = request.quota.user;
    channel->started_ms = now_ms();
    channel->deadline_ms = request.timeout_ms ? channel->started_ms + request.timeout_ms : 0;
    channel->at_start = channel->lately = channel->latest = check_pressure(channel);
    if (!spawn(channel->id, &request, payload, &channel->child))
        channel_fail(channel, STAGE_RESOURCES, errno);
}

static bool is_alive(const struct channel *channel) {
    return channel && channel->child.pid && !channel->reaped;
}

void command_signal(uint64_t id, struct signal_request request) {
    struct channel *channel = channel_find(id);
    int number = (int)request.number;
    if (channel) child_learn_pid(&channel->child);
    if (request.scope == TO_ALL && number == SIGKILL) {
        /* A child that is still starting may not have reached its cgroup. */
        if (is_alive(channel)) kill(channel->child.pid, SIGKILL);
        cgroup_kill(id, commands_reap);
    } else if (request.scope == TO_ALL) {
        cgroup_signal(id, number, 0);
    } else if (request.scope == TO_OTHERS) {
        if (channel) cgroup_signal(id, number, channel->child.pid);
    } else if (is_alive(channel)) {
        if (request.scope != TO_GROUP || kill(-channel->child.pid, number))
            kill(channel->child.pid, number);
    } else if (channel && channel->phase == SETTLING && request.scope == TO_GROUP) {
        kill(-channel->child.pid, number);
    }
}

void command_resize(struct channel *channel, struct resize_request size) {
    struct winsize window = {.ws_col = size.cols, .ws_row = size.rows};
    if (channel->flags & SPAWN_PTY) ioctl(channel->child.output[0], TIOCSWINSZ, &window);
}

static void discard_output(struct channel *channel) {
    for (int stream = 0; stream < 2; stream++) sink_adopt(&channel->child.output[stream]);
}

void command_abandon(struct channel *channel) {
    /* An applet may be putting a file in its place. */
    bool gently = channel->flags & SPAWN_APPLET;
    struct signal_request request = {gently ? SIGTERM : SIGKILL, gently ? TO_PROCESS : TO_ALL};
    if (is_alive(channel)) command_signal(channel->id, request);
    if (channel->reaped) discard_output(channel);
    cgroup_release(channel->id);
}

static void read_status(void *subject) {
    struct channel *channel = subject;
    struct failure failure;
    if (!child_learn_pid(&channel->child) && !channel->reaped) return;
    ssize_t length = read(channel->child.status, &failure, sizeof failure);
    if (length < 0 && !channel->reaped) return;
    close_fd(&channel->child.status);
    if (length == sizeof failure)
        channel_fail(channel, (enum stage)failure.stage, (int)failure.error);
    else
        channel_emit(channel, STARTED, NULL, 0);
    channel->settling.silent_bytes = channel->acknowledged + channel->log.length;
    channel->settling.next_watch_ms = now_ms() + FIRST_WATCH_MS;
}

static void begin_settling(struct channel *channel) {
    channel->phase = SETTLING;
    channel_close_input(channel);
    if (!channel->exit.code || channel->exit.reason) return;
    /* A limit that some other command hit long ago says nothing about an ordinary failure. */
    struct pressure now = check_pressure(channel);
    bool killed = channel->exit.code == 128 + SIGKILL;
    if (now.oom_kills > (killed ? channel->at_start : channel->lately).oom_kills) {
        channel->exit.reason = REASON_MEMORY;
    } else if (now.refused_forks > channel->lately.refused_forks) {
        channel->exit.reason = REASON_PROCESSES;
        commands_cull();
    }
}

static bool has_settled(struct channel *channel) {
    const struct child *child = &channel->child;
    bool held = false;
    for (int stream = 0; stream < 2; stream++)
        held |= child->output[stream] >= 0 && !is_hung_up(child->output[stream]);
    if (!held || channel->out_of_time) return true;
    /* The end of a terminal would hang up programs that are saving their work. */
    if (child->keeper && stop_is_under_way() && cgroup_list(channel->id, (pid_t[2]){0}, 2) > 1) {
        channel->settling.next_look_ms = now_ms() + STOP_POLL_MS;
        return false;
    }
    uint64_t bytes = channel->acknowledged + channel->log.length;
    return is_settled(&channel->settling, channel->id, child, bytes);
}

/* A daemon may hold the pipes open for ever, so the command's output is what they hold now. */
static void begin_draining(struct channel *channel) {
    channel->phase = DRAINING;
    for (int stream = 0; stream < 2; stream++) {
        int waiting = 0;
        ioctl(channel->child.output[stream], FIONREAD, &waiting);
        channel->drain_left[stream] =
            channel->flags & SPAWN_PTY ? PTY_DRAIN_BYTES : (size_t)waiting;
    }
}

static bool has_output(const struct channel *channel) {
    return channel->child.output[0] >= 0 || channel->child.output[1] >= 0;
}

/* A service's channel also tells the host when it is safe to start the service again. */
static bool lingers(const struct channel *channel) {
    return has_output(channel) ||
           (channel->flags & SPAWN_SERVICE && cgroup_list(channel->id, &(pid_t){0}, 1));
}

static void close_if_spent(int *fd) {
    int waiting = 0;
    if (*fd >= 0 && is_hung_up(*fd) && !ioctl(*fd, FIONREAD, &waiting) && !waiting) close_fd(fd);
}

/* Ends a terminal so that its writers may go on, but its readers do not wait for ever. */
static void end_terminal(struct child *child) {
    struct termios modes;
    bool by_lines = !tcgetattr(child->terminal, &modes) && modes.c_lflag & ICANON;
    child_leave_terminal(child);
    if (!by_lines || !write_all(child->output[0], &modes.c_cc[VEOF], 1))
        close_fd(&child->output[0]);
}

/* At the limit, ends the oldest lingering channel. It takes one of the same user if there is one,
 * so that no user can silence another's daemons. */
static void make_room_to_linger(uint64_t user) {
    struct channel *oldest = NULL;
    size_t count = 0;
    for (struct channel *channel = channels; channel; channel = channel->next) {
        if (channel->phase != LINGERING) continue;
        count++;
        if (!oldest || oldest->user != user || channel->user == user) oldest = channel;
    }
    if (count < MAX_LINGERING) return;
    discard_output(oldest);
    channel_emit(oldest, ENDED, NULL, 0);
}

static void finish(struct channel *channel) {
    if (channel->flags & SPAWN_PTY) end_terminal(&channel->child);
    for (int stream = 0; stream < 2; stream++) close_if_spent(&channel->child.output[stream]);
    if (lingers(channel)) {
        make_room_to_linger(channel->user);
        channel->exit.flags |= EXIT_LINGERS;
    }
    if (sandbox_is_empty()) channel->exit.flags |= EXIT_LAST;
    channel_emit(channel, EXITED, &channel->exit, sizeof channel->exit);
    if (channel->exit.flags & EXIT_LINGERS) channel->phase = LINGERING;
}

bool command_is_watched(const struct channel *channel) {
    return channel->phase == RUNNING && is_alive(channel) && !(channel->flags & SPAWN_APPLET);
}

void command_advance(struct channel *channel) {
    if (channel->deadline_ms && now_ms() >= channel->deadline_ms) {
        channel->deadline_ms = 0;
        commands_reap();
        if (is_alive(channel)) {
            channel->exit.reason = REASON_TIMEOUT;
            command_signal(channel->id, (struct signal_request){SIGKILL, TO_ALL});
        } else {
            channel->out_of_time = true;
        }
    }
    if (is_alive(channel) && now_ms() >= channel->latest.at_ms + PRESSURE_SAMPLE_MS) {
        channel->lately = channel->latest;
        channel->latest = check_pressure(channel);
    }
    if (channel->phase == STARTING && channel->reaped) read_status(channel);
    if (channel->phase == STARTING) loop_watch(channel->child.status, POLLIN, read_status, channel);
    if (command_is_watched(channel))
        watch_pipes(&channel->settling, channel->id, &channel->child, channel->started_ms);
    if (channel->phase == RUNNING && channel->reaped) begin_settling(channel);
    if (channel->phase == SETTLING && has_settled(channel)) begin_draining(channel);
    if (channel->phase == DRAINING) {
        for (int stream = 0; stream < 2; stream++)
            if (!channel_read_output(channel, stream)) channel->drain_left[stream] = 0;
        if (!channel->drain_left[0] && !channel->drain_left[1]) finish(channel);
    }
    if (channel->phase == LINGERING && !lingers(channel)) channel_emit(channel, ENDED, NULL, 0);
}
