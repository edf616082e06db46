/* The sandbox's root: its disk as an overlay on the image. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../util.h"
#include "mounts.h"
#include "vm.h"

#define OVERLAY                                                                                    \
    "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,index=off,"           \
    "metacopy=off"

/* The mounts inside the root. A sandbox that has broken these must still start. Container engines
 * cannot build overlays on an overlay, so their directories lie on the disk itself. */
static const struct {
    const char *source, *parent, *path;
} extras[] = {
    {"/system/lib/modules", "/lib", "/lib/modules"},
    {"/disk/docker", "/var/lib", "/var/lib/docker"},
    {"/disk/containerd", "/var/lib", "/var/lib/containerd"},
    {"/disk/containers", "/var/lib", "/var/lib/containers"},
};

static bool ensure_directory(const char *path) {
    struct stat info;
    if (!lstat(path, &info) && S_ISDIR(info.st_mode)) return true;
    unlink(path);
    return !mkdir(path, 0755);
}

/* Container engines count on a restart to empty /run, and refuse to start if it did not. The rest
 * of /run stays: no init system would make its directories again. */
static void hide_stale_state(void) {
    static const char *const paths[] = {"/run/containerd", "/run/containers", "/run/crun",
                                        "/run/docker",     "/run/libpod",     "/run/netns",
                                        "/run/runc"};
    unlink("/run/docker.pid");
    for (size_t i = 0; i < COUNT(paths); i++) {
        struct stat info;
        char options[16];
        if (lstat(paths[i], &info) || !S_ISDIR(info.st_mode)) continue;
        snprintf(options, sizeof options, "mode=%o", info.st_mode & 0777);
        mount("tmpfs", paths[i], "tmpfs", MS_NOSUID | MS_NODEV, options);
    }
}

static void write_machine_id(const char *machine_id) {
    unlink("/etc/machine-id");
    int fd = open("/etc/machine-id", O_WRONLY | O_CREAT | O_EXCL, 0444);
    write_all(fd, machine_id, strlen(machine_id));
    close_fd(&fd);
}

const char *enter_root(const char *machine_id) {
    umask(022);
    mkdir("/disk/upper", 0755);
    mkdir("/disk/work", 0700);
    mkdir("/sandbox", 0755);
    if (mount("overlay", "/sandbox", "overlay", MS_NOATIME, OVERLAY)) return "mount the root";
    int trees[COUNT(extras)], devices = copy_mount("/dev"), system = copy_mount("/sys");
    for (size_t i = 0; i < COUNT(extras); i++) {
        mkdir(extras[i].source, 0711);
        trees[i] = copy_mount(extras[i].source);
    }
    /* The kernel's initial filesystem cannot be pivoted away, only covered. */
    if (chdir("/sandbox") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") || chdir("/"))
        return "enter the root";
    if (!ensure_directory("/dev") || !place_mount(devices, "/dev", false) ||
        !ensure_directory("/sys") || !place_mount(system, "/sys", false) ||
        !ensure_directory("/proc") ||
        mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, "hidepid=2,gid=0"))
        return "mount /dev, /proc and /sys";
    if (!machine_id) return NULL;
    for (size_t i = 0; i < COUNT(extras); i++) {
        if (access(extras[i].parent, F_OK)) continue;
        mkdir(extras[i].path, 0755);
        place_mount(trees[i], extras[i].path, true);
    }
    hide_stale_state();
    ensure_directory("/etc");
    write_machine_id(machine_id);
    /* An init system would make it, and fusermount cannot unmount without it. */
    (void)!symlink("../proc/self/mounts", "/etc/mtab");
    return NULL;
}
