/* Runs the command of a RUN as Docker would: with its user's groups alone, and its variables. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../account.h"
#include "../../util.h"
#include "../applet.h"
#include "build.h"

#define MAX_GROUPS 1024
#define KILL_POLL_US 200
#define KILL_PATIENCE_MS 5000

/* The codes are those of `docker run`. */
static _Noreturn void give_up(int code, const char *what, const char *subject) {
    fprintf(stderr, "%s '%s': %s\n", what, subject, strerror(errno));
    _exit(code);
}

static void keep_own_variables(void) {
    char **kept = environ;
    for (char **each = environ; *each; each++)
        if (**each == 'x') *kept++ = *each + 1;
    *kept = NULL;
}

/* A user who is given with a group has no other. */
static bool become(const struct account *account, bool has_group) {
    gid_t groups[MAX_GROUPS] = {account->gid};
    int count = MAX_GROUPS;
    if (has_group || !account->name ||
        getgrouplist(account->name, account->gid, groups, &count) < 0)
        count = 1;
    return !setgroups((size_t)count, groups) && !setgid(account->gid) && !setuid(account->uid);
}

static _Noreturn void start(const char *user, const char *directory, char **command) {
    struct account account;
    if (!account_find(user, &account)) {
        fprintf(stderr, "The user '%s' is not in the image's /etc/passwd and /etc/group.\n", user);
        _exit(125);
    }
    char path[PATH_MAX];
    resolve(directory, path);
    if (access(path, F_OK)) make_directories(path, (struct owner){account.uid, account.gid});
    if (chdir(path)) give_up(125, "Cannot enter", directory);
    /* Opening /dev/stdout opens the pipe afresh, perhaps as yet another user. */
    for (int fd = 1; fd < 3; fd++)
        if (fchown(fd, account.uid, account.gid) || fchmod(fd, 0622))
            give_up(125, "Cannot become", user);
    if (!become(&account, strchr(user, ':'))) give_up(125, "Cannot become", user);
    keep_own_variables();
    const char *home = getenv("HOME");
    if (!home || !*home) setenv("HOME", account.home, true);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    umask(022);
    setsid();
    execvp(*command, command);
    give_up(errno == ENOENT ? 127 : 126, "Cannot run", *command);
}

void run_step(char **arguments) {
    /* On a host it would end everything, so it works only as a child of a sandbox's guest. */
    errno = EPERM;
    if (getppid() != 1 || !getenv("PINFOLD_GUEST")) fail_at("a step outside a sandbox");
    /* A container's guest may not set the name, so the host already has. */
    (void)!sethostname(arguments[2], strlen(arguments[2]));
    if (!is_set(arguments[3]) && dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), 0))
        fail_at("/dev/null");
    char *cas = arguments[4], **command = arguments + 5;
    pid_t pid = fork();
    if (!pid) start(arguments[0], arguments[1], command);
    int status;
    if (pid < 0 || (*cas ? wait_lending_to_jvms(pid, &status, cas) : waitpid(pid, &status, 0)) < 0)
        give_up(125, "Cannot start", *command);
    for (uint64_t end = now_ms() + KILL_PATIENCE_MS; !kill(-1, SIGKILL) && now_ms() < end;)
        usleep(KILL_POLL_US);
    take_back_from_jvms();
    exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}
