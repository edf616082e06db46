/* Bringing the machine up, as far as that is the same for every session. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <net/if.h>
#include <net/route.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../util.h"
#include "vm.h"

/* As in host/engines/microvm/qemu.py. */
#define ROUTER_ADDRESS 0xC612000A /* 198.18.0.10 */
#define NETMASK 0xFFFFFFF8
#define PORT_PATIENCE_MS 60000

static void mount_at(const char *source, const char *path, const char *kind, unsigned long flags,
                     const char *options) {
    mkdir(path, 0755);
    if (mount(source, path, kind, flags, options)) die(path);
}

static void load_modules(void) {
    struct dirent **names;
    int count = scandir("/modules", &names, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "/modules/%s", names[i]->d_name);
        if (*names[i]->d_name == '.') continue;
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (syscall(SYS_finit_module, fd, "", 0L) && errno != EEXIST) die(path);
        close(fd);
        unlink(path);
    }
}

static void populate_dev(void) {
    mount_at("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=666,mode=620,gid=5");
    mount_at("shm", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777,size=40%");
    mount_at("mqueue", "/dev/mqueue", "mqueue", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
    if (symlink("/proc/self/fd", "/dev/fd") || symlink("fd/0", "/dev/stdin") ||
        symlink("fd/1", "/dev/stdout") || symlink("fd/2", "/dev/stderr") ||
        chmod("/dev/fuse", 0666))
        die("populate /dev");
}

static struct sockaddr address_of(uint32_t address) {
    struct sockaddr_in inet = {.sin_family = AF_INET, .sin_addr = {htonl(address)}};
    struct sockaddr generic;
    memcpy(&generic, &inet, sizeof generic);
    return generic;
}

static void configure_network(void) {
    /* The gateway carries no IPv6, so nothing should wait for it. */
    write_text(AT_FDCWD, "/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct ifreq address = {.ifr_name = "eth0", .ifr_addr = address_of(OWN_ADDRESS)};
    struct ifreq mask = {.ifr_name = "eth0", .ifr_netmask = address_of(NETMASK)};
    struct ifreq up = {.ifr_name = "eth0", .ifr_flags = IFF_UP};
    struct rtentry route = {.rt_dst = address_of(0),
                            .rt_genmask = address_of(0),
                            .rt_gateway = address_of(ROUTER_ADDRESS),
                            .rt_flags = RTF_UP | RTF_GATEWAY};
    if (ioctl(fd, SIOCSIFFLAGS, &loopback) || ioctl(fd, SIOCSIFADDR, &address) ||
        ioctl(fd, SIOCSIFNETMASK, &mask) || ioctl(fd, SIOCSIFFLAGS, &up) ||
        ioctl(fd, SIOCADDRT, &route))
        die("configure the network");
    close(fd);
}

/* What programs find in a container, and what a distribution's start-up would have set. */
static void tune_kernel(void) {
    static const char *const settings[][2] = {
        {"/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"},
        {"/proc/sys/net/ipv4/ping_group_range", "0 2147483647"},
        {"/proc/sys/kernel/pid_max", "4194304"},
        {"/proc/sys/kernel/threads-max", "100000"},
        {"/proc/sys/fs/protected_hardlinks", "1"},
        {"/proc/sys/fs/protected_symlinks", "1"},
        {"/proc/sys/fs/inotify/max_user_watches", "524288"},
        /* Programs reserve more than they use, and on a large host nothing refuses them. */
        {"/proc/sys/vm/overcommit_memory", "1"},
        /* What is not on the disk is lost in a panic, and has to be written at a stop. */
        {"/proc/sys/vm/dirty_bytes", "268435456"},
        {"/proc/sys/vm/dirty_background_bytes", "67108864"},
        {"/proc/sys/vm/dirty_expire_centisecs", "500"},
    };
    for (size_t i = 0; i < COUNT(settings); i++)
        if (!write_text(AT_FDCWD, settings[i][0], settings[i][1])) die(settings[i][0]);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){65536, 524288});
    setrlimit(RLIMIT_NPROC, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
}

static void prepare_cgroups(void) {
    const char *controllers = "+cpu +memory +pids";
    mount_at("cgroup", "/sys/fs/cgroup", "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
    if (!write_text(AT_FDCWD, "/sys/fs/cgroup/cgroup.subtree_control", controllers) ||
        mkdir("/sys/fs/cgroup/work", 0755) ||
        !write_text(AT_FDCWD, "/sys/fs/cgroup/work/cgroup.subtree_control", controllers))
        die("make the cgroups");
}

static int open_port_if_named(const char *device, const char *name) {
    char path[PATH_MAX], found[32] = {0};
    snprintf(path, sizeof path, "/sys/class/virtio-ports/%s/name", device);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool matches = read(fd, found, sizeof found - 1) > 0 && !strcmp(strtok(found, "\n"), name);
    close_fd(&fd);
    snprintf(path, sizeof path, "/dev/%s", device);
    return matches ? open(path, O_RDWR | O_CLOEXEC) : -1;
}

/* A port appears, and learns its name, a moment after its driver has loaded. */
int open_port(const char *name) {
    int port = -1;
    for (uint64_t deadline = now_ms() + PORT_PATIENCE_MS; port < 0; usleep(1000)) {
        if (now_ms() > deadline) die(name);
        DIR *ports = opendir("/sys/class/virtio-ports");
        for (struct dirent *each; port < 0 && ports && (each = readdir(ports));)
            port = open_port_if_named(each->d_name, name);
        if (ports) closedir(ports);
    }
    return port;
}

void boot_machine(void) {
    mount_at("devtmpfs", "/dev", "devtmpfs", MS_NOSUID, "mode=755");
    mount_at("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
    mount_at("sysfs", "/sys", "sysfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
    load_modules();
    /* It has the other modules, and the modprobe that the kernel calls for them. */
    mount_at("/dev/vda", "/system", "erofs", MS_RDONLY, NULL);
    if (symlink("system/sbin", "/sbin") || symlink("system/lib", "/lib")) die("link /system");
    populate_dev();
    configure_network();
    tune_kernel();
    prepare_cgroups();
}
