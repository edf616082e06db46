/* A library that criu preloads for a dump, so that a thread in sleep() sleeps on afterwards.
 *
 * The kernel continues such a call from notes of its own, which criu loses. So criu has it fail as
 * a signal would, in the original too, and BusyBox's `sleep` ends at once. But the time that is
 * left has been written over the time that was asked for, so the same call can simply be made
 * again, which criu knows how to do. A caller that keeps the two apart is ready to do that itself.
 */
#include <stdbool.h>
#include <stddef.h>

/* It is built without a C library, and finds this in criu's. */
void *dlsym(void *library, const char *name);
#define RTLD_NEXT ((void *)-1)

enum { PTRACE_GETREGSET = 0x4204, NT_PRSTATUS = 1 };
struct iovec {
    long *base;
    size_t size;
};

/* These are of x86-64, which alone has this many registers. */
enum { R10 = 7, RESULT = 10, RDX = 12, RSI = 13, RDI = 14, CALL = 15, REGISTERS = 27 };
enum { NANOSLEEP = 35, RESTART_SYSCALL = 219, CLOCK_NANOSLEEP = 230 };
enum { ERESTARTNOHAND = 514, ERESTART_RESTARTBLOCK = 516 };

/* After an earlier stop, only the arguments tell which call it was. poll and futex, the others that
 * are continued in this way, have a 32-bit number as one of these two. */
static bool is_sleep(const long *registers, long call, int asked, int left) {
    return (registers[CALL] == call || registers[CALL] == RESTART_SYSCALL) &&
           registers[asked] == registers[left] && registers[asked] >= 1L << 32;
}

static void have_sleep_made_again(long *registers) {
    if (registers[RESULT] != -ERESTART_RESTARTBLOCK) return;
    if (is_sleep(registers, NANOSLEEP, RDI, RSI))
        registers[CALL] = NANOSLEEP;
    else if (is_sleep(registers, CLOCK_NANOSLEEP, RDX, R10))
        registers[CALL] = CLOCK_NANOSLEEP;
    else
        return;
    registers[RESULT] = -ERESTARTNOHAND;
}

long ptrace(int request, int thread, long address, struct iovec *data) {
    static long (*real)(int, ...);
    if (!real) *(void **)&real = dlsym(RTLD_NEXT, "ptrace");
    long result = real(request, thread, address, data);
    bool has_read = !result && request == PTRACE_GETREGSET && (int)address == NT_PRSTATUS;
    if (has_read && data->size == REGISTERS * sizeof(long)) have_sleep_made_again(data->base);
    return result;
}
