#include "sysinfo.h"

#include <linux/seccomp.h>
#include <linux/sysinfo.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../process.h"
#include "../util.h"
#include "load.h"
#include "memory.h"

/* C libraries disagree on the type of ioctl's request, and these do not fit musl's. */
static bool ask(int calls, unsigned long request, void *subject) {
    return !syscall(SYS_ioctl, calls, request, subject);
}

static void describe(struct sysinfo *info) {
    struct timespec since_boot;
    clock_gettime(CLOCK_BOOTTIME, &since_boot);
    info->uptime = since_boot.tv_sec + !!since_boot.tv_nsec;
    for (size_t i = 0; i < COUNT(info->loads); i++)
        info->loads[i] = (unsigned long)(load_averages[i] * (1 << SI_LOAD_SHIFT));
    info->totalram = memory.total * 1024;
    info->freeram = memory.free * 1024;
    info->sharedram = memory.shared * 1024;
    info->procs = (uint16_t)MIN(load_threads(), UINT16_MAX);
    info->mem_unit = 1;
}

bool sysinfo_take(int calls, struct sysinfo_call *call) {
    struct seccomp_notif taken = {0};
    if (!ask(calls, SECCOMP_IOCTL_NOTIF_RECV, &taken)) return false;
    *call = (struct sysinfo_call){taken.id, (pid_t)taken.pid, (off_t)taken.data.args[0]};
    return true;
}

void sysinfo_answer(int calls, struct sysinfo_call call) {
    /* Being static, it has zeroes between its fields, and nothing of the guest's stack. */
    static struct sysinfo info;
    describe(&info);
    int caller = process_open_memory(call.thread);
    /* While the call still waits, its pid has not passed to another process. */
    bool written = caller >= 0 && ask(calls, SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) &&
                   pwrite(caller, &info, sizeof info, call.address) == sizeof info;
    close_fd(&caller);
    /* The kernel answers a process that hides its memory, and refuses a bad address. */
    struct seccomp_notif_resp reply = {.id = call.id,
                                       .flags = written ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ask(calls, SECCOMP_IOCTL_NOTIF_SEND, &reply);
}
