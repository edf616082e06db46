/* The steps that make the container's namespaces and its first process. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/sched.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "steps.h"

static int user_namespace = -1, cgroup_namespace = -1;

static bool die_with_parent(pid_t parent) {
    errno = ESRCH;
    return !prctl(PR_SET_PDEATHSIG, SIGKILL, 0L, 0L, 0L) && getppid() == parent;
}

bool die_with(char **parent) {
    return die_with_parent(atoi(*parent));
}

/* Forks. Being born in a cgroup v2 is quick, while moving there waits for a kernel-wide lock. */
static pid_t clone_into(const char *cgroup, unsigned long flags) {
    struct clone_args how = {.flags = flags, .exit_signal = SIGCHLD};
    if (*cgroup) {
        int directory = open(cgroup, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (directory < 0) return -1;
        how.flags |= CLONE_INTO_CGROUP;
        how.cgroup = (unsigned)directory;
    }
    pid_t pid = (pid_t)syscall(SYS_clone3, &how, sizeof how);
    if (*cgroup && pid >= 0) close((int)how.cgroup);
    return pid;
}

static const char *proc_path(pid_t pid, const char *name) {
    static char path[48];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return path;
}

/* Makes the user and cgroup namespaces with a child, which is gone again when this returns.
 *
 * Only a process outside a user namespace may map its ids. And the root of a cgroup namespace is
 * the cgroup of its maker, which in v2 must be empty before it can limit its children. */
bool make_user_namespace(char **cgroup_map) {
    pid_t launcher = getpid();
    pid_t maker = clone_into(cgroup_map[0], CLONE_NEWUSER | CLONE_NEWCGROUP);
    if (maker < 0) return false;
    if (!maker) {
        if (die_with_parent(launcher)) pause();
        _exit(1);
    }
    const char *map = cgroup_map[1];
    bool made = write_text(proc_path(maker, "uid_map"), map) &&
                write_text(proc_path(maker, "gid_map"), map) &&
                (user_namespace = open(proc_path(maker, "ns/user"), O_RDONLY)) >= 0 &&
                (cgroup_namespace = open(proc_path(maker, "ns/cgroup"), O_RDONLY)) >= 0;
    return !kill(maker, SIGKILL) && waitpid(maker, NULL, 0) == maker && made;
}

/* Returns only in a child that is in `cgroup`. The launcher waits, and exits as that child does. */
static bool carry_on_in(const char *cgroup) {
    pid_t launcher = getpid(), child = clone_into(cgroup, 0);
    int status;
    if (!child) return die_with_parent(launcher);
    if (child < 0 || waitpid(child, &status, 0) < 0) return false;
    _exit(status != 0);
}

bool start_first_process(char **cgroup) {
    /* Entering a cgroup may need the host's capabilities, which the user namespace takes away. */
    if (**cgroup && !carry_on_in(*cgroup)) return false;
    /* The user namespace comes before the others, so that it owns them. */
    if (setns(user_namespace, CLONE_NEWUSER) || close(user_namespace)) return false;
    unsigned long namespaces =
        CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS;
    /* This process sleeps until the new one execs or exits. */
    pid_t first = clone_into("", namespaces | CLONE_VFORK);
    if (first < 0) return false;
    if (first) _exit(dprintf(report, "%d\n", first) < 0);

    return !setns(cgroup_namespace, CLONE_NEWCGROUP) && !close(cgroup_namespace) &&
           !setgroups(0, NULL) && !setresgid(0, 0, 0) && !setresuid(0, 0, 0) && setsid() >= 0 &&
           !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL);
}

bool unshare_mounts(char **none) {
    return !unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL);
}

bool enter(char **pid) {
    int process = (int)syscall(SYS_pidfd_open, atoi(*pid), 0), status;
    int namespaces = CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWPID;
    if (process < 0 || setns(process, namespaces) || close(process)) return false;
    pid_t child = fork();
    if (!child) return !setresgid(0, 0, 0) && !setresuid(0, 0, 0);
    if (child < 0 || waitpid(child, &status, 0) < 0) return false;
    _exit(status != 0);
}

bool raise_loopback(char **none) {
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    return fd >= 0 && !ioctl(fd, SIOCSIFFLAGS, &request) && !close(fd);
}

bool set_hostname(char **name) {
    return !sethostname(*name, strlen(*name));
}
