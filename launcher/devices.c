/* Limits the devices that a cgroup v2 may open. It has no files for that, and takes a program. */
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "steps.h"

#define MAX_DEVICES 16

enum { VERDICT = BPF_REG_0, REQUEST = BPF_REG_1, TYPE, MAJOR, MINOR };

static struct bpf_insn program[6 + 5 * MAX_DEVICES];
static unsigned length;

static void emit(uint8_t code, uint8_t target, uint8_t source, int offset, long value) {
    program[length++] =
        (struct bpf_insn){code, target & 15, source & 15, (int16_t)offset, (int32_t)value};
}

static void load(uint8_t target, int field) {
    emit(BPF_LDX | BPF_MEM | BPF_W, target, REQUEST, field, 0);
}

static void skip_unless(uint8_t subject, long value, int instructions) {
    emit(BPF_JMP | BPF_JNE | BPF_K, subject, 0, instructions, value);
}

static void answer(bool allowed) {
    emit(BPF_ALU64 | BPF_MOV | BPF_K, VERDICT, 0, 0, allowed);
    emit(BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
}

/* `devices` lists character devices as MAJOR:MINOR, with spaces between. A minor may be `*`. */
static bool compile(const char *devices) {
    load(TYPE, offsetof(struct bpf_cgroup_dev_ctx, access_type));
    load(MAJOR, offsetof(struct bpf_cgroup_dev_ctx, major));
    load(MINOR, offsetof(struct bpf_cgroup_dev_ctx, minor));
    emit(BPF_ALU | BPF_AND | BPF_K, TYPE, 0, 0, 0xFFFF); /* The upper half is the access. */
    errno = EINVAL;
    for (int count = 0; *devices; count++) {
        char *colon;
        long major = strtol(devices, &colon, 10);
        if (*colon != ':' || count == MAX_DEVICES) return false;
        bool any_minor = colon[1] == '*';
        skip_unless(TYPE, BPF_DEVCG_DEV_CHAR, any_minor ? 3 : 4);
        skip_unless(MAJOR, major, any_minor ? 2 : 3);
        if (!any_minor) skip_unless(MINOR, atol(colon + 1), 2);
        answer(true);
        devices += strcspn(devices, " ");
        devices += strspn(devices, " ");
    }
    answer(false);
    return true;
}

bool allow_only_devices(char **cgroup_devices) {
    if (!compile(cgroup_devices[1])) return false;
    /* The kernel insists that every unused byte of a request is zero. */
    static union bpf_attr loading, attaching;
    loading.prog_type = BPF_PROG_TYPE_CGROUP_DEVICE;
    loading.insns = (uintptr_t)program;
    loading.insn_cnt = length;
    loading.license = (uintptr_t)"";
    int loaded = (int)syscall(SYS_bpf, BPF_PROG_LOAD, &loading, sizeof loading);
    int cgroup = loaded < 0 ? -1 : open(cgroup_devices[0], O_RDONLY | O_DIRECTORY);
    if (cgroup < 0) return false;
    attaching.target_fd = (unsigned)cgroup;
    attaching.attach_bpf_fd = (unsigned)loaded;
    attaching.attach_type = BPF_CGROUP_DEVICE;
    /* With this flag, no program in a cgroup below can take this one's place. */
    attaching.attach_flags = BPF_F_ALLOW_MULTI;
    return !syscall(SYS_bpf, BPF_PROG_ATTACH, &attaching, sizeof attaching) && !close(loaded) &&
           !close(cgroup);
}
