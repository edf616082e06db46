#include "spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <termios.h>
#include <unistd.h>

#include "account.h"
#include "cgroup.h"
#include "quota.h"

#define STATUS_FD 3

bool applets_are_hidden;

struct program {
    uint32_t flags;
    struct quota quota;
    const char *user, *directory;
    char **argv; /* argv[-1] is spare, for an interpreter */
    char **envp;
};

static _Noreturn void fail(enum stage stage) {
    struct failure failure = {stage, (uint32_t)errno};
    write_all(STATUS_FD, &failure, sizeof failure);
    _exit(127);
}

static void exec_file(char *path, char **argv) {
    execv(path, argv);
    if (errno != ENOEXEC) return;
    /* As in a shell, text without a #! line is a shell script. */
    char start[128];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, start, sizeof start);
    if (length >= 0 && !memchr(start, 0, (size_t)length)) {
        argv[-1] = (char[]){"sh"};
        argv[0] = path;
        execv("/bin/sh", argv - 1);
    }
    errno = ENOEXEC;
}

static void exec_on_path(char **argv) {
    if (strchr(argv[0], '/')) {
        exec_file(argv[0], argv);
        return;
    }
    int error = ENOENT;
    for (const char *next = getenv("PATH"); next;) {
        char path[PATH_MAX];
        int length = (int)strcspn(next, ":");
        int needed =
            snprintf(path, sizeof path, "%.*s%s%s", length, next, length ? "/" : "", *argv);
        next = next[length] ? next + length + 1 : NULL;
        struct stat found;
        if (needed >= (int)sizeof path || stat(path, &found) || S_ISDIR(found.st_mode)) continue;
        exec_file(path, argv);
        error = errno;
        if (error != EACCES) break;
    }
    errno = error;
}

/* Puts TMPDIR in the user's home, because in /tmp another user could take the name first. */
static void use_own_temporary_directory(const char *home) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/.tmp", home) >= (int)sizeof path) return;
    mkdir(path, 0700);
    if (!access(path, W_OK)) setenv("TMPDIR", path, false);
}

/* Opening /dev/stdout opens the pipe afresh, so its mode must also suit any user that the command
 * turns into. Such a user may reopen each pipe only in the direction in which it already has it.
 * Others cannot try: a pipe has no path but the /proc entry of a process that holds it. */
static bool allow_reopening(uid_t owner, uint32_t flags) {
    bool may_change_user = !(flags & (SPAWN_CONFINED | SPAWN_APPLET));
    for (int fd = 0; fd < 3; fd++) {
        if (fchown(fd, owner, (gid_t)-1)) return false;
        if (may_change_user && !(flags & SPAWN_PTY) && fchmod(fd, fd ? 0622 : 0644)) return false;
    }
    return true;
}

void keep_terminal(void) {
    for (;;) pause();
}

/* Returns in a new process, in the terminal's foreground. The caller becomes the keeper. */
static void fork_from_keeper(void) {
    /* Block every signal but ILL: see process.c. */
    sigset_t most;
    sigfillset(&most);
    sigdelset(&most, SIGILL);
    sigprocmask(SIG_SETMASK, &most, NULL);
    /* The new process is a child of the guest, so that the guest gets its exit. */
    long pid =
        ioctl(0, TIOCSCTTY, 0) ? -1 : syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0L, 0L, 0L, 0L);
    if (pid > 0) {
        syscall(SYS_close_range, 0, ~0u, 0);
        /* criu crashes as it restores the terminal of a process that has no descriptor. */
        open("/", O_RDONLY | O_DIRECTORY);
        execle("/proc/self/exe", "pinfold-guest", "terminal", NULL, (char *[]){NULL});
        keep_terminal();
    }
    write_all(STATUS_FD, &(pid_t){getpid()}, sizeof(pid_t));
    if (pid < 0 || setpgid(0, 0) || tcsetpgrp(0, getpid())) fail(STAGE_RESOURCES);
}

/* The child, from fork to exec. */
static _Noreturn void run(const struct program *program, const int stdio[3], int status) {
    /* Before any path is followed: /proc/self/fd would lead to the guest's own descriptors. */
    for (int fd = 0; fd < 3; fd++) dup2(stdio[fd], fd);
    if (dup3(status, STATUS_FD, O_CLOEXEC) < 0) _exit(127);
    setsid();
    if (program->flags & SPAWN_PTY) fork_from_keeper();
    if (syscall(SYS_close_range, STATUS_FD + 1, ~0u, 0)) fail(STAGE_RESOURCES);

    sigset_t blocked;
    sigemptyset(&blocked);
    if (program->flags & SPAWN_APPLET) { /* see applets/draft.h */
        sigaddset(&blocked, SIGUSR1);
        sigaddset(&blocked, SIGUSR2);
    }
    signal(SIGPIPE, SIG_DFL);
    sigprocmask(SIG_SETMASK, &blocked, NULL);

    struct account account;
    if (!account_find(program->user, &account)) fail(STAGE_USER);
    bool confined = program->flags & SPAWN_CONFINED;
    if (!allow_reopening(account.uid, program->flags) ||
        !account_become(&account, confined, program->flags & SPAWN_PTY))
        fail(STAGE_USER);
    if (chdir(program->directory)) fail(STAGE_DIRECTORY);

    environ = program->envp;
    setenv("HOME", account.home, false);
    if (account.name) {
        setenv("USER", account.name, false);
        setenv("LOGNAME", account.name, false);
    }
    if (confined && !(program->flags & SPAWN_APPLET)) use_own_temporary_directory(account.home);
    if (program->flags & SPAWN_APPLET)
        execv("/proc/self/exe", program->argv);
    else
        exec_on_path(program->argv);
    fail(STAGE_EXEC);
}

static bool open_pipe(int *ours, int *theirs, bool we_write) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return false;
    *ours = ends[we_write];
    *theirs = ends[!we_write];
    return !fcntl(*ours, F_SETFL, O_NONBLOCK);
}

static bool open_pipes(struct child *child, int stdio[3]) {
    return open_pipe(&child->input, &stdio[0], true) &&
           open_pipe(&child->output[0], &stdio[1], false) &&
           open_pipe(&child->output[1], &stdio[2], false);
}

static bool open_terminal(struct child *child, int stdio[3], struct resize_request size) {
    /* Not /dev/ptmx: sandbox root can replace that link, but nothing on the devpts mount. */
    int master = child->output[0] =
        open("/dev/pts/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    if (master < 0 || unlockpt(master)) return false;
    child->terminal = ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    struct termios modes;
    if (child->terminal < 0 || tcgetattr(child->terminal, &modes)) return false;
    modes.c_iflag |= IUTF8;
    tcsetattr(child->terminal, TCSANOW, &modes);
    ioctl(master, TIOCSWINSZ, &(struct winsize){.ws_col = size.cols, .ws_row = size.rows});
    for (int fd = 0; fd < 3; fd++)
        if ((stdio[fd] = fcntl(child->terminal, F_DUPFD_CLOEXEC, 0)) < 0) return false;
    return (child->input = fcntl(master, F_DUPFD_CLOEXEC, 0)) >= 0;
}

static bool take_strings(struct cursor *strings, char **into, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        if (!(into[i] = take_string(strings))) return false;
    return true;
}

static bool start(uint64_t id, const struct program *program, struct resize_request size,
                  struct child *child) {
    int stdio[3] = {-1, -1, -1}, status = -1;
    bool started = (program->flags & SPAWN_PTY ? open_terminal(child, stdio, size)
                                               : open_pipes(child, stdio)) &&
                   open_pipe(&child->status, &status, false) &&
                   (child->pid = cgroup_fork(id, program->quota)) >= 0;
    if (started && !child->pid) run(program, stdio, status);
    int error = errno;
    struct stat input;
    if (started && !fstat(stdio[0], &input)) child->input_pipe = input.st_ino;
    child->session = child->pid;
    if ((child->pid_is_keepers = started && program->flags & SPAWN_PTY)) child->keeper = child->pid;
    for (int fd = 0; fd < 3; fd++) close_fd(&stdio[fd]);
    close_fd(&status);
    if (!started) {
        child_close(child);
        cgroup_release(id);
        child->pid = 0;
    } else if (!(program->flags & SPAWN_STDIN)) {
        close_fd(&child->input);
    }
    errno = error;
    return started;
}

bool spawn(uint64_t id, const struct spawn_request *request, struct cursor strings,
           struct child *child) {
    size_t count = (size_t)request->argc + request->envc;
    errno = EINVAL;
    if (!request->argc || count > strings.left) return false;
    /* A spare slot, argv and its NULL, the environment and its NULL. */
    char **pointers = allocate((count + 3) * sizeof *pointers);
    struct program program = {request->flags, request->quota, .argv = pointers + 1};
    program.envp = program.argv + request->argc + 1;
    program.user = take_string(&strings);
    program.directory = take_string(&strings);
    errno = EINVAL;
    bool started = take_strings(&strings, program.argv, request->argc) &&
                   take_strings(&strings, program.envp, request->envc) &&
                   start(id, &program, request->size, child);
    if (started) take(&strings, &quota_find(request->quota.user)->uid, sizeof(uint32_t));
    int error = errno;
    free(pointers);
    errno = error;
    return started;
}

bool child_learn_pid(struct child *child) {
    if (!child->pid_is_keepers) return true;
    ssize_t length = read(child->status, &child->pid, sizeof child->pid);
    /* The program was killed before it could say, so the keeper's exit stands for its own. */
    if (!length) child_leave_terminal(child);
    child->pid_is_keepers = length < 0;
    return length >= 0;
}

void child_leave_terminal(struct child *child) {
    if (child->keeper) kill(child->keeper, SIGKILL);
    child->keeper = 0;
    close_fd(&child->terminal);
}

void child_close(struct child *child) {
    child_leave_terminal(child);
    close_fd(&child->input);
    close_fd(&child->output[0]);
    close_fd(&child->output[1]);
    close_fd(&child->status);
}
