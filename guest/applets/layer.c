/* Writes what a microVM has changed in its image, as the tar that host/trees/archive.py describes.
 * Only the machine's own kernel ever reads its disk, so the host cannot do this itself. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/mount.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../util.h"
#include "../vm/vm.h"
#include "applet.h"

#define BLOCK 512
#define WHITEOUT ".wh."
#define OPAQUE WHITEOUT WHITEOUT ".opq"
#define MAX_XATTR_BYTES (1 << 16)

struct first_name {
    ino_t inode;
    char path[];
};

static char path[PATH_MAX], value[MAX_XATTR_BYTES];
static const char zeroes[2 * BLOCK];
static struct buffer records;
static void *first_names;

static void send_bytes(const void *data, size_t size) {
    if (size && fwrite(data, 1, size, stdout) != size) fail_at("the output");
}

static void pad(uint64_t size) {
    send_bytes(zeroes, -size % BLOCK);
}

/* A PAX record starts with its length, which counts its own digits. */
static void add_record(const char *key, const char *data, size_t size) {
    char number[24];
    size_t rest = strlen(key) + size + strlen(" =\n"), digits = 1;
    while ((size_t)sprintf(number, "%zu", rest + digits) > digits) digits++;
    buffer_append(&records, number, digits);
    buffer_append(&records, " ", 1);
    buffer_append(&records, key, strlen(key));
    buffer_append(&records, "=", 1);
    buffer_append(&records, data, size);
    buffer_append(&records, "\n", 1);
}

static void add_text(const char *key, const char *text) {
    add_record(key, text, strlen(text));
}

static void add_number(const char *key, long long number) {
    char text[24];
    add_record(key, text, (size_t)sprintf(text, "%lld", number));
}

static void send_block(char kind, mode_t mode, size_t size) {
    char block[BLOCK] = "entry";
    sprintf(block + 100, "%07o", mode & 07777);
    sprintf(block + 124, "%011zo", size);
    block[156] = kind;
    memcpy(block + 257, "ustar\00000", 8);
    memset(block + 148, ' ', 8);
    unsigned sum = 0;
    for (size_t i = 0; i < BLOCK; i++) sum += (unsigned char)block[i];
    sprintf(block + 148, "%06o", sum);
    send_bytes(block, BLOCK);
}

/* The records say all but the kind and the mode. */
static void send_header(char kind, mode_t mode, const char *name) {
    add_text("path", name);
    send_block('x', 0, records.length);
    send_bytes(records.data, records.length);
    pad(records.length);
    records.length = 0;
    send_block(kind, mode, 0);
}

static void send_marker(int directory_length, const char *prefix, const char *leaf) {
    static char name[2 * PATH_MAX];
    snprintf(name, sizeof name, "%.*s/%s%s", directory_length, path, prefix, leaf);
    send_header('0', 0, name);
}

static void add_xattrs(void) {
    static char names[MAX_XATTR_BYTES];
    ssize_t length = llistxattr(path, names, sizeof names), size;
    if (length < 0) fail_at(path);
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        if ((size = lgetxattr(path, name, value, sizeof value)) < 0) continue;
        char key[4 * NAME_MAX] = "SCHILY.xattr.";
        for (char *letter = name; *letter; letter++)
            sprintf(key + strlen(key), strchr("%=", *letter) ? "%%%02X" : "%c", *letter);
        if (!strcmp(name, "trusted.overlay.redirect"))
            add_record("PINFOLD.redirect", value, (size_t)size);
        else if (strncmp(name, "trusted.", strlen("trusted.")))
            add_record(key, value, (size_t)size);
    }
}

static int compare_inodes(const void *first, const void *second) {
    ino_t a = *(const ino_t *)first, b = *(const ino_t *)second;
    return (a > b) - (a < b);
}

/* Returns the path at which the archive already has this file, or NULL. */
static const char *earlier_name(const struct stat *info) {
    if (S_ISDIR(info->st_mode) || info->st_nlink < 2) return NULL;
    struct first_name *name = allocate(sizeof *name + strlen(path) + 1), **found;
    name->inode = info->st_ino;
    strcpy(name->path, path);
    if (!(found = tsearch(name, &first_names, compare_inodes))) fail_at(path);
    if (*found == name) return NULL;
    free(name);
    return (*found)->path;
}

static void send_file(const struct stat *info) {
    add_number("size", info->st_size);
    send_header('0', info->st_mode, path);
    int fd = open(path, O_RDONLY | O_NOFOLLOW);
    for (off_t left = info->st_size; left;) {
        ssize_t length = read(fd, value, MIN(sizeof value, (size_t)left));
        if (length <= 0) fail_at(path);
        send_bytes(value, (size_t)length);
        left -= length;
    }
    close(fd);
    pad((uint64_t)info->st_size);
}

static void send_entry(const char *leaf);

static void send_directory(const struct stat *info) {
    size_t length = strlen(path);
    send_header('5', info->st_mode, path);
    if (lgetxattr(path, "trusted.overlay.opaque", value, 2) == 1 && *value == 'y')
        send_marker((int)length, OPAQUE, "");
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, NULL);
    if (count < 0) fail_at(path);
    for (int i = 0; i < count; free(entries[i++])) {
        const char *leaf = entries[i]->d_name;
        if (is_dot_or_dot_dot(leaf)) continue;
        errno = ENAMETOOLONG;
        if (length + 1 + strlen(leaf) >= sizeof path) fail_at(path);
        sprintf(path + length, "/%s", leaf);
        send_entry(leaf);
        path[length] = 0;
    }
    free(entries);
}

static void send_entry(const char *leaf) {
    struct stat info;
    if (lstat(path, &info)) fail_at(path);
    if (S_ISCHR(info.st_mode) && !info.st_rdev) {
        add_text("PINFOLD.kind", "whiteout");
        send_marker((int)(strlen(path) - strlen(leaf) - 1), WHITEOUT, leaf);
        return;
    }
    /* Images hold no devices or sockets, but one of these still hides what the image has there. */
    if (S_ISCHR(info.st_mode) || S_ISBLK(info.st_mode) || S_ISSOCK(info.st_mode)) {
        add_text("PINFOLD.kind", "socket");
        send_header('6', 0, path);
        return;
    }
    if (!strncmp(leaf, WHITEOUT, strlen(WHITEOUT))) add_text("PINFOLD.kind", "literal");
    const char *first = earlier_name(&info);
    if (first) {
        add_text("linkpath", first);
        send_header('1', 0, path);
        return;
    }
    add_number("uid", info.st_uid);
    add_number("gid", info.st_gid);
    sprintf(value, "%lld.%09ld", (long long)MAX(0, info.st_mtim.tv_sec), info.st_mtim.tv_nsec);
    add_text("mtime", value);
    add_xattrs();
    if (S_ISDIR(info.st_mode)) {
        send_directory(&info);
    } else if (S_ISREG(info.st_mode)) {
        send_file(&info);
    } else if (S_ISLNK(info.st_mode)) {
        ssize_t length = readlink(path, value, sizeof value);
        if (length < 0) fail_at(path);
        add_record("linkpath", value, (size_t)length);
        send_header('2', info.st_mode, path);
    } else {
        send_header('6', info.st_mode, path);
    }
}

/* The disk is mounted already, outside this root. A second mount of it shows the same files. */
static int mount_disk(void) {
    long context = syscall(SYS_fsopen, "ext4", 0);
    if (syscall(SYS_fsconfig, context, FSCONFIG_SET_STRING, "source", SESSION_DISK, 0) ||
        syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0))
        return -1;
    return (int)syscall(SYS_fsmount, context, 0, MOUNT_ATTR_RDONLY);
}

void pack_layer(char **arguments) {
    if (fchdir(mount_disk()) || chdir("upper")) fail_at(SESSION_DISK);
    send_entry(strcpy(path, "."));
    send_bytes(zeroes, sizeof zeroes);
}
