/* Carries the guest's byte stream between its socket and the host's serial port.
 *
 * A port has no connections: bytes of the last server's may still be on their way when the next one
 * comes. So each begins with a random marker, which the host sends and this sends back.
 */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../util.h"
#include "vm.h"

#define ABSENT_HOST_NAP_US 50000

static pid_t copiers[2];
static char chunk[256 << 10];

/* A port reads as ended for as long as its host is away. */
static size_t read_port(int port, char *into, size_t size) {
    ssize_t length;
    while ((length = read(port, into, size)) <= 0) usleep(ABSENT_HOST_NAP_US);
    return (size_t)length;
}

/* The host sends nothing after the marker until it has had it back. */
static void skip_to(int port, const char *marker) {
    size_t size = strlen(marker), held = 0;
    while (held < size || memcmp(chunk + held - size, marker, size)) {
        if (held > size) memmove(chunk, chunk + held - size, size);
        held = MIN(held, size);
        held += read_port(port, chunk + held, sizeof chunk - held);
    }
}

static void copy_inwards(int port, int guest, const char *marker, int found) {
    skip_to(port, marker);
    write_all(found, "", 1);
    while (write_all(guest, chunk, read_port(port, chunk, sizeof chunk))) continue;
}

static void copy_outwards(int port, int guest, const char *marker, int found) {
    if (read(found, chunk, 1) != 1 || !write_all(port, marker, strlen(marker))) return;
    for (ssize_t length; (length = read(guest, chunk, sizeof chunk)) > 0;)
        if (!write_all(port, chunk, (size_t)length)) return;
}

const char *relay_restart(int port, const char *marker) {
    for (int i = 0; i < 2; i++)
        if (copiers[i] > 0 && !kill(copiers[i], SIGKILL)) waitpid(copiers[i], NULL, 0);
    copiers[0] = copiers[1] = 0;
    int found[2], guest = sandbox_connect();
    if (guest < 0 || pipe2(found, O_CLOEXEC)) return "reach the sandbox's first process";
    for (int i = 0; i < 2; i++) {
        if ((copiers[i] = fork())) continue;
        write_text(AT_FDCWD, "/proc/self/oom_score_adj", "-1000");
        (i ? copy_inwards : copy_outwards)(port, guest, marker, found[i]);
        _exit(0);
    }
    close(guest);
    close(found[0]);
    close(found[1]);
    return copiers[0] < 0 || copiers[1] < 0 ? "fork" : NULL;
}
