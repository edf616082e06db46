#include "process.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <time.h>
#include <unistd.h>

#include "account.h"
#include "util.h"

#define MAX_THREADS 64
#define MAX_DESCRIPTORS 32
#define FORKED_WITHOUT_EXEC 0x40
#define MS_PER_TICK 10
/* A shell forks a pipe's reader right after it has made the pipe. */
#define LONGEST_FORK_MS 10
#define PIPE_FILESYSTEM 0x50495045
/* AT_STATX_DONT_SYNC, without which a file on FUSE could keep us waiting. */
#define AS_CACHED 0x4000

/* Returns the stat fields after the name, which may hold anything. Valid until the next call. */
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

static unsigned active_threads(int directory, unsigned most_read, unsigned most_found) {
    int fd = openat(directory, "task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *threads = fd < 0 ? NULL : fdopendir(fd);
    if (!threads) return 0;
    unsigned active = 0;
    struct dirent *each;
    for (unsigned i = 0; active < most_found && i < most_read && (each = readdir(threads)); i++) {
        char path[sizeof each->d_name + 8];
        snprintf(path, sizeof path, "%s/stat", each->d_name);
        active += *each->d_name != '.' && is_active(*read_stat(fd, path));
    }
    closedir(threads);
    return active;
}

static bool read_state(int directory, struct process *process) {
    int terminal, threads;
    unsigned flags;
    uint64_t ticks[4], blocked, caught;
    const char *fields = read_stat(directory, "stat");
    if (sscanf(fields,
               "%c %d %d %d %d %*s %u %*s %*s %*s %*s %" SCNu64 " %" SCNu64 " %" SCNu64 " %" SCNu64
               " %*s %*s %d %*s %" SCNu64 " %*s %*s %*s %*s %*s %*s %*s %*s %*s"
               " %" SCNu64 " %" SCNu64 " %" SCNu64,
               &process->state, &process->parent, &process->group, &process->session, &terminal,
               &flags, &ticks[0], &ticks[1], &ticks[2], &ticks[3], &threads, &process->started,
               &blocked, &process->ignored, &caught) != 15)
        return false;
    process->on_terminal = terminal;
    /* The fields follow the pid and the name, as in "7 (bash) ". */
    process->is_subshell = flags & FORKED_WITHOUT_EXEC && !strncmp(fields - 4, "sh) ", 4);
    process->cpu_ms = (ticks[0] + ticks[1] + ticks[2] + ticks[3]) * MS_PER_TICK;
    /* No program waits for ILL. One that blocks it has blocked them all, for a moment. */
    if (blocked >> (SIGILL - 1) & 1) blocked = 0;
    process->catches_child_signal = caught >> (SIGCHLD - 1) & 1;
    process->handled = (blocked | caught) & ~process->ignored;
    process->active =
        is_active(process->state) || (threads > 1 && active_threads(directory, MAX_THREADS, 1));
    return threads > 1 || (process->state != 'Z' && process->state != 'X');
}

static bool stat_cached(int directory, const char *path, struct stat *info) {
    return !fstatat(directory, path, info, AT_EMPTY_PATH | AS_CACHED);
}

static ino_t pipe_at(int directory, const char *path) {
    struct stat info;
    return stat_cached(directory, path, &info) && S_ISFIFO(info.st_mode) ? info.st_ino : 0;
}

static int64_t in_ms(struct timespec time) {
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static bool is_older(int pipe, const struct process *process) {
    struct stat info;
    struct timespec now, since_boot;
    if (fstat(pipe, &info)) return false;
    clock_gettime(CLOCK_REALTIME, &now);
    clock_gettime(CLOCK_BOOTTIME, &since_boot);
    int64_t age = in_ms(since_boot) - (int64_t)process->started * MS_PER_TICK;
    return in_ms(now) - in_ms(info.st_ctim) > age + LONGEST_FORK_MS;
}

/* `handle` only names the pipe, so that nothing else is ever opened in its place. */
static void measure_input(int handle, const struct process *process, struct input *input) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", handle);
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC), unread = 0, spare[2];
    if (fd < 0) return;
    struct statfs filesystem;
    input->is_fifo = !fstatfs(fd, &filesystem) && filesystem.f_type != PIPE_FILESYSTEM;
    input->is_older = !input->is_fifo && is_older(fd, process);
    input->is_last = is_hung_up(fd);
    ioctl(fd, FIONREAD, &unread);
    input->unread = (uint64_t)unread;
    /* A FIFO reports no hang-up to a reader that came after it. Peeking finds its end. */
    if (input->is_fifo && !unread && !pipe2(spare, O_CLOEXEC)) {
        input->is_last = !tee(fd, spare[1], 1, SPLICE_F_NONBLOCK);
        close(spare[0]);
        close(spare[1]);
    }
    close(fd);
}

/* Fills handles[1] and on. A pipe that the process also writes is only a way to wake itself. */
static void open_other_inputs(int directory, ino_t standard_input, int handles[MAX_INPUTS]) {
    int fd = openat(directory, "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *descriptors = fd < 0 ? NULL : fdopendir(fd);
    if (!descriptors) return;
    struct {
        int number;
        ino_t inode;
        bool writes;
    } ends[MAX_DESCRIPTORS];
    size_t count = 0;
    struct dirent *each;
    for (int i = 0; i < MAX_DESCRIPTORS && (each = readdir(descriptors));) {
        if (*each->d_name == '.') continue;
        i++;
        struct stat link;
        ends[count].inode = pipe_at(fd, each->d_name);
        if (!ends[count].inode || fstatat(fd, each->d_name, &link, AT_SYMLINK_NOFOLLOW)) continue;
        ends[count].number = atoi(each->d_name);
        ends[count++].writes = link.st_mode & S_IWUSR;
    }
    for (size_t i = 0, found = 1; i < count && found < MAX_INPUTS; i++) {
        bool skip = ends[i].inode == standard_input;
        for (size_t j = 0; j < count; j++)
            skip |= ends[j].inode == ends[i].inode && (ends[j].writes || j < i);
        if (skip) continue;
        char name[16];
        snprintf(name, sizeof name, "%d", ends[i].number);
        handles[found++] = openat(fd, name, O_PATH | O_CLOEXEC);
    }
    closedir(descriptors);
}

static void read_pipes(int directory, struct process *process) {
    struct stat owner, info;
    if (fstat(directory, &owner)) return;
    int handles[MAX_INPUTS];
    for (size_t i = 0; i < MAX_INPUTS; i++) handles[i] = -1;
    /* Without CAP_SYS_PTRACE, which a container lacks, only its own user sees these files. */
    access_files_as(owner.st_uid, owner.st_gid);
    handles[0] = openat(directory, "fd/0", O_PATH | O_CLOEXEC);
    process->pipes[0] = pipe_at(handles[0], "");
    process->pipes[1] = pipe_at(directory, "fd/1");
    process->pipes[2] = pipe_at(directory, "fd/2");
    open_other_inputs(directory, process->pipes[0], handles);
    access_files_as(0, 0);
    for (size_t i = 0; i < MAX_INPUTS; i++) {
        struct input *input = &process->inputs[i];
        if (handles[i] < 0) continue;
        if ((input->inode = pipe_at(handles[i], "")))
            measure_input(handles[i], process, input);
        else if (!i && stat_cached(handles[i], "", &info) && S_ISSOCK(info.st_mode))
            *input = (struct input){.inode = info.st_ino, .is_socket = true};
        close_fd(&handles[i]);
    }
}

static int open_process(pid_t pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d", pid);
    return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

bool process_read(pid_t pid, struct process *process) {
    *process = (struct process){.pid = pid};
    int directory = open_process(pid);
    bool lives = directory >= 0 && read_state(directory, process);
    if (lives) read_pipes(directory, process);
    close_fd(&directory);
    return lives;
}

int process_open_memory(pid_t pid) {
    int directory = open_process(pid), memory = -1;
    struct stat owner;
    if (!fstat(directory, &owner)) {
        access_files_as(owner.st_uid, owner.st_gid); /* As in read_pipes. */
        memory = openat(directory, "mem", O_WRONLY | O_CLOEXEC);
        access_files_as(0, 0);
    }
    close_fd(&directory);
    return memory;
}

unsigned count_active_threads(void) {
    DIR *proc = opendir("/proc");
    if (!proc) return 0;
    unsigned active = 0;
    for (struct dirent *entry; (entry = readdir(proc));) {
        int directory = atoi(entry->d_name) > 1 ? open_process(atoi(entry->d_name)) : -1;
        if (directory >= 0) active += active_threads(directory, ~0u, ~0u);
        close_fd(&directory);
    }
    closedir(proc);
    return active;
}

bool process_handles(const struct process *process, int signal) {
    return process->handled >> (signal - 1) & 1;
}

bool process_ignores(const struct process *process, int signal) {
    return process->ignored >> (signal - 1) & 1;
}
