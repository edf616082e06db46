#include "referral.h"

#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* C libraries disagree on the type of ioctl's request, and these do not fit musl's. */
static bool ask(int calls, unsigned long request, void *subject) {
    return !syscall(SYS_ioctl, calls, request, subject);
}

bool referral_take(int calls, struct referral *call) {
    struct seccomp_notif taken = {0};
    if (!ask(calls, SECCOMP_IOCTL_NOTIF_RECV, &taken)) return false;
    *call = (struct referral){taken.id, (pid_t)taken.pid, taken.data.nr, taken.data.args[0]};
    return true;
}

bool referral_waits(int calls, struct referral call) {
    return ask(calls, SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id);
}

void referral_answer(int calls, struct referral call, int error) {
    struct seccomp_notif_resp reply = {.id = call.id, .error = -error};
    ask(calls, SECCOMP_IOCTL_NOTIF_SEND, &reply);
}

void referral_allow(int calls, struct referral call) {
    struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ask(calls, SECCOMP_IOCTL_NOTIF_SEND, &reply);
}
