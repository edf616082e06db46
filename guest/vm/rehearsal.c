/* An emulator translates each piece of the kernel the first time that it runs, and a template does
 * not keep that work. It is most of the time to a session's first command. So while one processor
 * mounts the disks, another goes through the steps of a command. */
#include <fcntl.h>
#include <poll.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../cgroup.h"
#include "../cgroupfs.h"
#include "../spawn.h"
#include "vm.h"

#define CHANNEL 1

static void rehearse(void) {
    char strings[] = "1:1\0/\0pinfold-guest\0list\0/system";
    struct spawn_request request = {.flags = SPAWN_APPLET, .argc = 3};
    struct child child = NO_CHILD;
    cgroupfs_init(open("/sys/fs/cgroup/work", O_RDONLY | O_DIRECTORY), 1);
    cgroup_refused_forks(ADMINISTRATOR, CHANNEL);
    if (!spawn(CHANNEL, &request, (struct cursor){strings, sizeof strings}, &child)) return;
    poll(&(struct pollfd){child.output[0], POLLIN, 0}, 1, -1);
    waitpid(child.pid, NULL, 0);
    cgroup_release(CHANNEL);
}

void start_rehearsal(void) {
    if (get_nprocs() < 2 || fork()) return;
    rehearse();
    _exit(0);
}
