/* PID 1 of every session, and the applets that it runs for file calls.
 *
 *   pinfold-guest serve N              in a container: see serve.h
 *   pinfold-guest machine              in a virtual machine: see vm/vm.h
 *   pinfold-guest terminal             the keeper of spawn.h
 *   pinfold-guest terminate GRACE_MS   under a first process of version 1: see terminate.h
 *   pinfold-guest VERB ...             see applets/applet.h
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "applets/applet.h"
#include "park.h"
#include "serve.h"
#include "size/size.h"
#include "spawn.h"
#include "terminate.h"
#include "vm/vm.h"

int main(int argc, char **argv) {
    const char *verb = argc > 1 ? argv[1] : "";
    if (argc == 3 && !strcmp(verb, "serve")) {
        size_init(LISTENER_FD + 1 + atoi(argv[2]));
        park_init(1 + atoi(argv[2]) + 2);
        serve(atoi(argv[2]));
    }
    if (getpid() == 1 && !strcmp(verb, "machine")) run_machine();
    if (!strcmp(verb, "terminal")) keep_terminal();
    if (!strcmp(verb, "counter")) return measure_counter();
    /* On a host it would end everything, so it works only as a child of a sandbox's guest. */
    if (argc == 3 && !strcmp(verb, "terminate") && getppid() == 1 && getenv("PINFOLD_GUEST")) {
        terminate_all(strtoull(argv[2], NULL, 10));
        return 0;
    }
    return run_applet(argc - 1, argv + 1);
}
