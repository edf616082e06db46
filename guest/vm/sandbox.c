/* These turn a machine without disks into one session's, and end that session. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/random.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../bind.h"
#include "../serve.h"
#include "../util.h"
#include "mounts.h"
#include "vm.h"

#define FREEZE_FILESYSTEM _IOWR('X', 119, int)
#define THAW_FILESYSTEM _IOWR('X', 120, int)
#define RESIZE_EXT4 _IOW('f', 16, uint64_t)
#define BLOCK_BYTES 4096

/* The guest listens at a path outside the sandbox's root. An abstract name would be open to all. */
static const struct sockaddr_un guest_address = {AF_UNIX, "/guest.socket"};
static int disk = -1, first_process = -1;
static pid_t first_pid;

/* Every clone of a template starts with the same generator, and a clock that stands in the past. */
static bool renew(const struct start_request *request) {
    struct {
        int bits, size;
        char bytes[sizeof request->seed];
    } entropy = {256, sizeof entropy.bytes, {0}};
    memcpy(entropy.bytes, request->seed, strlen(request->seed));
    int fd = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
    bool reseeded = !ioctl(fd, RNDADDENTROPY, &entropy) && !ioctl(fd, RNDRESEEDCRNG);
    close_fd(&fd);
    struct timespec now = {(time_t)(request->time_ns / 1000000000),
                           (long)(request->time_ns % 1000000000)};
    return reseeded && !clock_settime(CLOCK_REALTIME, &now);
}

static bool limit(const char *file, uint64_t number) {
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, number);
    return write_text(AT_FDCWD, file, text);
}

/* The host may have made the disk larger since its last session. */
static void grow_filesystem(uint64_t blocks) {
    struct statvfs now;
    /* Less than a twentieth of the disk is the filesystem's own. */
    if (!fstatvfs(disk, &now) && now.f_blocks < blocks - blocks / 20)
        syscall(SYS_ioctl, disk, RESIZE_EXT4, &blocks);
}

/* Mounts the session's disks. A template has seen only stand-ins, and has kept nothing of them. */
static const char *mount_disks(uint64_t disk_bytes) {
    mkdir("/image", 0755);
    mkdir("/disk", 0755);
    if (mount("/dev/vdb", "/image", "erofs", MS_RDONLY, NULL)) return "mount the image";
    if (mount(SESSION_DISK, "/disk", "ext4", MS_NOATIME,
              "discard,noinit_itable,no_prefetch_block_bitmaps") ||
        (disk = open("/disk", O_RDONLY | O_CLOEXEC)) < 0)
        return "mount the sandbox's disk";
    grow_filesystem(disk_bytes / BLOCK_BYTES);
    return NULL;
}

/* Returns only if it fails. */
static const char *become_guest(int listener, int report, bool for_build) {
    unsigned char random[16];
    char machine_id[34];
    if (getrandom(random, sizeof random, 0) < 0) return "make a machine id";
    for (size_t i = 0; i < sizeof random; i++) sprintf(machine_id + 2 * i, "%02x\n", random[i]);
    /* A stale pid file from an earlier session must not name one of this session's processes. */
    uint32_t last_pid;
    if (getrandom(&last_pid, sizeof last_pid, 0) < 0) return "pick the first pid";
    limit("/proc/sys/kernel/ns_last_pid", 1 + last_pid % (1 << 21));
    int cgroups = open("/sys/fs/cgroup/work", O_RDONLY | O_DIRECTORY);
    const char *failed = enter_root(for_build ? NULL : machine_id);
    if (failed) return failed;
    int ports[] = {fcntl(listener, F_DUPFD, 100), fcntl(cgroups, F_DUPFD, 100)};
    close(report);
    for (int i = 0; i < 2; i++) dup2(ports[i], LISTENER_FD + i);
    syscall(SYS_close_range, LISTENER_FD + 2, ~0u, 0);
    serve(1);
}

static const char *start_guest(bool for_build) {
    /* The child's memory is a copy, so a pointer to a literal means the same here. */
    struct {
        const char *step;
        int error;
    } failure;
    int report[2], listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (const void *)&guest_address, sizeof guest_address) || listen(listener, 4) ||
        pipe(report))
        return "listen for the host";
    long flags = CLONE_NEWPID | CLONE_NEWNS | CLONE_PIDFD | SIGCHLD;
    if ((first_pid = (pid_t)syscall(SYS_clone, flags, 0L, &first_process, 0L, 0L)) == 0) {
        failure.step = become_guest(listener, report[1], for_build);
        failure.error = errno;
        write_all(report[1], &failure, sizeof failure);
        _exit(1);
    }
    if (first_pid < 0) return "start the sandbox's first process";
    close(listener);
    close(report[1]);
    bool failed = read(report[0], &failure, sizeof failure) == sizeof failure;
    close(report[0]);
    if (!failed) return NULL;
    close_fd(&first_process);
    errno = failure.error;
    return failure.step;
}

static const char *individualize(const struct start_request *request) {
    if (!renew(request)) return "set the clock and the random seed";
    if (!limit("/sys/fs/cgroup/work/memory.max", request->memory_bytes) ||
        !limit("/sys/fs/cgroup/work/pids.max", request->processes))
        return "set the limits";
    return NULL;
}

const char *sandbox_start(const struct start_request *request) {
    errno = EALREADY;
    if (disk >= 0) return "start twice";
    start_rehearsal();
    const char *failed = individualize(request);
    if (!failed) failed = mount_disks(request->disk_bytes);
    return failed ? failed : start_guest(request->for_build);
}

/* Waits for a child that exits with an errno, and says whether that was 0. */
static bool succeeds(pid_t child) {
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0) return false;
    errno = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
    return !errno;
}

const char *sandbox_renew(const struct start_request *request, char *hostname) {
    const char *failed = individualize(request);
    if (failed || (failed = sandbox_freeze(false))) return failed;
    break_outward_connections();
    pid_t child = fork();
    if (!child) {
        struct cursor name = {hostname, strlen(hostname) + 1};
        umask(022);
        _exit(setns(first_process, CLONE_NEWNS) || !bind_session(name) ? errno : 0);
    }
    return succeeds(child) ? NULL : "set the hostname";
}

const char *sandbox_attach(unsigned drive, bool read_only, const char *path) {
    char source[32];
    snprintf(source, sizeof source, "/drive%u", drive);
    if (mkdir(source, 0755) || mount(source + 1, source, "virtiofs", MS_NODEV, NULL))
        return "mount the drive";
    int tree = copy_mount(source);
    if (tree < 0) return "find the drive";
    /* The host enforces it. This only lets programs see that it is so. */
    if (read_only) make_read_only(tree);
    pid_t child = fork();
    if (!child)
        _exit(setns(first_process, CLONE_NEWNS) || !place_mount(tree, path, false) ? errno : 0);
    close(tree);
    return succeeds(child) ? NULL : "attach the drive";
}

/* Writes go straight to a drive, except those to a file that is mapped. */
const char *sandbox_flush_drives(void) {
    for (unsigned drive = 0;; drive++) {
        char path[32];
        snprintf(path, sizeof path, "/drive%u", drive);
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0) return NULL;
        bool flushed = !syncfs(fd);
        close(fd);
        if (!flushed) return "write to a drive";
    }
}

const char *sandbox_freeze(bool frozen) {
    bool done = !syscall(SYS_ioctl, disk, frozen ? FREEZE_FILESYSTEM : THAW_FILESYSTEM, 0L);
    /* These errors only say that the disk was already frozen, or already thawed. */
    return done || errno == (frozen ? EBUSY : EINVAL) ? NULL : "freeze or thaw the disk";
}

const char *sandbox_halt(void) {
    if (disk < 0) return NULL;
    /* A process that waits for a frozen disk cannot even die. */
    sandbox_freeze(false);
    /* One that is stuck in the kernel would hold up the rest, so what there is goes out first. */
    if (first_process >= 0) kill(first_pid, SIGKILL);
    syncfs(disk);
    sync();
    if (first_process >= 0) waitpid(first_pid, NULL, 0);
    close_fd(&first_process);
    return sandbox_freeze(true);
}

int sandbox_watch(void) {
    return first_process;
}

int sandbox_connect(void) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(fd, (const void *)&guest_address, sizeof guest_address)) close_fd(&fd);
    return fd;
}
