#include "process.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "util.h"

#define MAX_THREADS 64
#define MS_PER_TICK 10
#define PIPE_FILESYSTEM 0x50495045
/* AT_STATX_DONT_SYNC, without which a file on FUSE could keep us waiting. */
#define AS_CACHED 0x4000

/* The fields after the name, which may itself hold anything. Valid until the next call. */
static const char *read_stat(int directory, const char *path) {
    static char text[1024];
    int fd = openat(directory, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, text, sizeof text - 1);
    close_fd(&fd);
    text[length > 0 ? length : 0] = 0;
    const char *name_end = strrchr(text, ')');
    return name_end && name_end[1] ? name_end + 2 : "";
}

static bool is_active(char state) {
    return state == 'R' || state == 'D';
}

static bool has_active_thread(int directory) {
    int fd = openat(directory, "task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *threads = fd < 0 ? NULL : fdopendir(fd);
    if (!threads) return false;
    bool active = false;
    struct dirent *each;
    for (int i = 0; !active && i < MAX_THREADS && (each = readdir(threads)); i++) {
        char path[sizeof each->d_name + 8];
        snprintf(path, sizeof path, "%s/stat", each->d_name);
        active = *each->d_name != '.' && is_active(*read_stat(fd, path));
    }
    closedir(threads);
    return active;
}

static bool read_state(int directory, struct process *process) {
    int terminal, threads;
    uint64_t ticks[4], blocked, caught;
    if (sscanf(read_stat(directory, "stat"),
               "%c %d %*s %d %d %*s %*s %*s %*s %*s %*s %" SCNu64 " %" SCNu64 " %" SCNu64
               " %" SCNu64 " %*s %*s %d %*s %" SCNu64 " %*s %*s %*s %*s %*s %*s %*s %*s %*s"
               " %" SCNu64 " %" SCNu64 " %" SCNu64,
               &process->state, &process->parent, &process->session, &terminal, &ticks[0],
               &ticks[1], &ticks[2], &ticks[3], &threads, &process->started, &blocked,
               &process->ignored, &caught) != 13)
        return false;
    process->on_terminal = terminal;
    process->cpu_ms = (ticks[0] + ticks[1] + ticks[2] + ticks[3]) * MS_PER_TICK;
    /* No program waits for ILL. One that blocks it has blocked them all, for a moment. */
    if (blocked >> (SIGILL - 1) & 1) blocked = 0;
    process->handled = (blocked | caught) & ~process->ignored;
    process->active = is_active(process->state) || (threads > 1 && has_active_thread(directory));
    return threads > 1 || (process->state != 'Z' && process->state != 'X');
}

/* Without CAP_SYS_PTRACE, which a container lacks, only its own user sees a process's files. */
static void look_as(uid_t uid, gid_t gid) {
    setfsgid(gid);
    setfsuid(uid);
    /* The change has reset this to the host's default. */
    prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L);
}

static ino_t pipe_at(int directory, const char *path) {
    struct stat info;
    bool found = !fstatat(directory, path, &info, AT_EMPTY_PATH | AS_CACHED);
    return found && S_ISFIFO(info.st_mode) ? info.st_ino : 0;
}

/* `handle` only names the pipe, so that nothing else is ever opened in its place. */
static void measure_input(int handle, struct process *process) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", handle);
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC), unread = 0, spare[2];
    if (fd < 0) return;
    struct statfs filesystem;
    process->input_is_fifo = !fstatfs(fd, &filesystem) && filesystem.f_type != PIPE_FILESYSTEM;
    process->input_is_last = is_hung_up(fd);
    ioctl(fd, FIONREAD, &unread);
    process->unread = (uint64_t)unread;
    /* A FIFO reports no hang-up to a reader that came after it. Peeking finds its end. */
    if (process->input_is_fifo && !unread && !pipe2(spare, O_CLOEXEC)) {
        process->input_is_last = !tee(fd, spare[1], 1, SPLICE_F_NONBLOCK);
        close(spare[0]);
        close(spare[1]);
    }
    close(fd);
}

static void read_pipes(int directory, struct process *process) {
    struct stat owner;
    if (fstat(directory, &owner)) return;
    look_as(owner.st_uid, owner.st_gid);
    int input = openat(directory, "fd/0", O_PATH | O_CLOEXEC);
    process->pipes[0] = pipe_at(input, "");
    process->pipes[1] = pipe_at(directory, "fd/1");
    process->pipes[2] = pipe_at(directory, "fd/2");
    look_as(0, 0);
    if (process->pipes[0]) measure_input(input, process);
    close_fd(&input);
}

bool process_read(pid_t pid, struct process *process) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d", pid);
    *process = (struct process){.pid = pid};
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool lives = directory >= 0 && read_state(directory, process);
    if (lives) read_pipes(directory, process);
    close_fd(&directory);
    return lives;
}

bool process_handles(const struct process *process, int signal) {
    return process->handled >> (signal - 1) & 1;
}

bool process_ignores(const struct process *process, int signal) {
    return process->ignored >> (signal - 1) & 1;
}
