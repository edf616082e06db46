/* Starts one container, as root, and prints the pid of its first process.
 *
 *   pinfold-launcher STEP ARGUMENT... STEP ARGUMENT... ...
 *
 * The arguments are the steps that src/pinfold/host/engines/container/spec.py lists. The first one
 * that fails is printed, and ends the launch. `tolerate ERRNO` excuses that error in the next step.
 *
 * Other lists of steps run criu, and confine a container that it is restoring: see the package
 * `pausing` beside that file.
 *
 * Only the server's own input reaches this program. The container's root is an empty directory
 * until the server swaps it, so no image and no sandbox's file can mislead a step.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "steps.h"

#define PATIENCE_S 60

int report = STDOUT_FILENO;

static bool finish(char **none) {
    _exit(0);
}

static const struct step {
    const char *verb;
    int arguments;
    bool (*take)(char **arguments);
} steps[] = {
    {"die_with", 1, die_with},
    {"chdir", 1, change_directory},
    {"mkdir", 1, make_directory},
    {"mkfile", 1, make_file},
    {"write", 2, write_file},
    {"chown", 2, give_file},
    {"symlink", 2, make_symlink},
    {"pass_listener", 1, pass_listener},
    {"pass_tree", 1, pass_tree},
    {"allow_only_devices", 2, allow_only_devices},
    {"make_user_namespace", 2, make_user_namespace},
    {"start_first_process", 1, start_first_process},
    {"raise_loopback", 0, raise_loopback},
    {"sethostname", 1, set_hostname},
    {"mount", 4, mount_filesystem},
    {"bind", 2, bind_mount},
    {"bind_tree", 2, bind_tree},
    {"bind_file", 2, bind_file},
    {"make_read_only", 1, make_read_only},
    {"mask", 2, mask},
    {"pivot_root", 0, pivot},
    {"setrlimit", 3, set_limit},
    {"keep_capabilities", 1, keep_capabilities},
    {"load_filter", 1, load_filter},
    {"run_guest", 2, run_guest},
    {"finish", 0, finish},
    {"keep_for_guest", 1, keep_for_guest},
    {"load_referrals", 1, load_referrals},
    {"unshare_mounts", 0, unshare_mounts},
    {"enter", 1, enter},
    {"unshare_cgroups_of", 1, unshare_cgroups_of},
    {"refer_calls_of", 1, refer_calls_of},
    {"hold", 2, hold},
    {"supervise", 1, supervise},
    {"run_the_rest", 1, run_the_rest},
};

static _Noreturn void fail(char **words, int count) {
    const char *cause = strerror(errno);
    for (int i = 0; i < count; i++) dprintf(report, i ? " %s" : "%s", words[i]);
    dprintf(report, ": %s\n", cause);
    _exit(1);
}

static const struct step *find_step(const char *verb) {
    for (size_t i = 0; i < COUNT(steps); i++)
        if (!strcmp(verb, steps[i].verb)) return &steps[i];
    return NULL;
}

int main(int argc, char **argv) {
    if (syscall(SYS_close_range, 3, ~0u, 0)) fail(argv, 1);
    umask(022);
    /* Ends a launch that the kernel keeps waiting. The first process does not inherit this. */
    alarm(PATIENCE_S);
    for (int at = 1; at < argc;) {
        int tolerated = 0;
        if (at + 2 < argc && !strcmp(argv[at], "tolerate")) {
            tolerated = atoi(argv[at + 1]);
            at += 2;
        }
        const struct step *step = find_step(argv[at]);
        errno = EINVAL;
        if (!step || at + step->arguments >= argc) fail(argv + at, 1);
        if (!step->take(argv + at + 1) && !(tolerated && errno == tolerated))
            fail(argv + at, 1 + step->arguments);
        at += 1 + step->arguments;
    }
    dprintf(report, "no step runs the guest\n");
    return 1;
}
