#include "sysinfo.h"

#include <linux/sysinfo.h>
#include <time.h>
#include <unistd.h>

#include "../process.h"
#include "../util.h"
#include "load.h"
#include "memory.h"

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

void sysinfo_answer(int calls, struct referral call) {
    /* Being static, it has zeroes between its fields, and nothing of the guest's stack. */
    static struct sysinfo info;
    describe(&info);
    int caller = process_open_memory(call.thread);
    /* While the call still waits, its pid has not passed to another process. */
    bool written = caller >= 0 && referral_waits(calls, call) &&
                   pwrite(caller, &info, sizeof info, (off_t)call.argument) == sizeof info;
    close_fd(&caller);
    /* The kernel answers a process that hides its memory, and refuses a bad address. */
    if (written)
        referral_answer(calls, call, 0);
    else
        referral_allow(calls, call);
}
