/* The steps that run criu, under a process that outlives the server.
 *
 * Killing criu halfway could break the processes that it is working on. So when the server goes,
 * criu gets time to notice and to put them back. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "steps.h"

static bool holds;

/* Keeps a copy of a process's descriptor, as number 3. The supervisor then stays until killed. */
bool hold(char **pid_descriptor) {
    int process = (int)syscall(SYS_pidfd_open, atoi(pid_descriptor[0]), 0);
    long copy = process < 0 ? -1 : syscall(SYS_pidfd_getfd, process, atoi(pid_descriptor[1]), 0);
    return holds = copy >= 0 && dup3((int)copy, process, O_CLOEXEC) == 3 && !close((int)copy);
}

/* The child is killed if it still runs this long after standard input has been closed. */
bool supervise(char **grace_s) {
    char supervisor[16];
    snprintf(supervisor, sizeof supervisor, "%d", getpid());
    alarm(0);
    pid_t child = prctl(PR_SET_PDEATHSIG, 0L, 0L, 0L, 0L) ? -1 : fork();
    if (!child) return die_with((char *[]){supervisor});
    int exits = child < 0 ? -1 : (int)syscall(SYS_pidfd_open, child, 0), status = 0;
    if (exits < 0) return false;
    signal(SIGPIPE, SIG_IGN);

    struct pollfd events[] = {{.fd = exits, .events = POLLIN}, {.fd = STDIN_FILENO}};
    poll(events, COUNT(events), -1);
    if (poll(events, 1, atoi(*grace_s) * 1000) <= 0) kill(child, SIGKILL);
    if (waitpid(child, &status, 0) < 0) return false;
    dprintf(report, "exit %d\n", WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
    while (holds) pause();
    _exit(0);
}

/* The program gets the launcher's environment, which may name a library for it to preload. */
bool run_the_rest(char **argv) {
    execv(*argv, argv);
    return false;
}
