/* Reads an origin: the build's context, or the root of a session of another stage or image. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <linux/openat2.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../../util.h"
#include "../applet.h"
#include "build.h"

#define SMALL_FILE_BYTES (32 << 10)
#define INSPECT (O_PATH | O_NOFOLLOW)

static int root;
static dev_t root_device;
static void (*deliver)(const struct delivery *);

static void open_origin(const char *origin) {
    struct stat info;
    if ((root = open(origin, O_PATH | O_DIRECTORY)) < 0 || fstat(root, &info)) fail_at(origin);
    root_device = info.st_dev;
}

/* The kernel keeps the path inside the origin, and out of the session's /dev, /proc and /sys. */
static int open_inside(const char *path, int flags) {
    struct open_how how = {(unsigned)flags, 0,
                           RESOLVE_IN_ROOT | RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS};
    int fd;
    /* Any rename or mount on the machine can make the kernel unsure of a `..`. */
    do fd = (int)syscall(SYS_openat2, root, path, &how, sizeof how);
    while (fd < 0 && errno == EAGAIN);
    if (fd < 0 && errno == EXDEV) errno = ENOENT;
    if (fd < 0) fail_at(path);
    return fd;
}

/* Writes where an open file lies in the sandbox. */
static void locate(int fd, char path[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    if (length < 0) fail_at(link);
    path[length] = 0;
}

typedef bool visitor(int directory, const char *leaf, char *name, const struct stat *info);

/* Visits what a directory holds, and goes into each directory for which `visit` returns true.
 * `name` has PATH_MAX bytes, and grows and shrinks on the way. */
static void walk(int parent, const char *leaf, char *name, unsigned depth, visitor *visit) {
    int fd = openat(parent, leaf, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    if (!directory) fail_at(name);
    size_t length = strlen(name), room = PATH_MAX - length;
    for (struct dirent *found; errno = 0, (found = readdir(directory)); name[length] = 0) {
        if (is_dot_or_dot_dot(found->d_name)) continue;
        struct stat info;
        errno = ENAMETOOLONG;
        if ((size_t)snprintf(name + length, room, length ? "/%s" : "%s", found->d_name) >= room ||
            fstatat(fd, found->d_name, &info, AT_SYMLINK_NOFOLLOW))
            fail_at(name);
        bool is_mounted = S_ISDIR(info.st_mode) && info.st_dev != root_device;
        if (is_mounted) info.st_mode = S_IFDIR | 0755, info.st_uid = info.st_gid = 0;
        if (visit(fd, found->d_name, name, &info) && !is_mounted && depth > 1)
            walk(fd, found->d_name, name, depth - 1, visit);
    }
    if (errno) fail_at(name);
    closedir(directory);
}

static bool list_one(int directory, const char *leaf, char *name, const struct stat *info) {
    printf("%c%s%c", S_ISDIR(info->st_mode) ? 'd' : S_ISREG(info->st_mode) ? 'f' : 'o', name, 0);
    return S_ISDIR(info->st_mode);
}

void survey(char **arguments) {
    open_origin(arguments[0]);
    int fd = open_inside(arguments[1], O_PATH);
    unsigned depth = (unsigned)atoi(arguments[2]);
    char path[PATH_MAX];
    struct stat info;
    if (fstat(fd, &info)) fail_at(arguments[1]);
    locate(fd, path);
    if (list_one(fd, "", path, &info) && depth) walk(fd, ".", strcpy(path, ""), depth, list_one);
}

/* The inode is not enough. An overlay shows the subvolumes of one btrfs as one device, and each
 * numbers its own inodes. */
struct linked {
    dev_t device;
    ino_t inode;
    off_t size;
    struct timespec changed;
    char name[];
};

static int compare_inodes(const void *left, const void *right) {
    return memcmp(left, right, sizeof(struct linked));
}

static void *linked_files;

/* Returns the name under which a file has already been delivered, or else notes this one. */
static char *earlier_name(const struct stat *info, const char *name) {
    struct linked *new = allocate(sizeof *new + strlen(name) + 1);
    *new = (struct linked){info->st_dev, info->st_ino, info->st_size, info->st_ctim};
    strcpy(new->name, name);
    struct linked **found = tsearch(new, &linked_files, compare_inodes);
    if (!found || *found == new) return NULL;
    free(new);
    return strcmp((*found)->name, name) ? (*found)->name : NULL;
}

/* Other attributes belong to this machine's security modules, or to the overlay. */
static void read_attributes(int fd, struct buffer *into) {
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t total = flistxattr(fd, names, sizeof names);
    for (char *name = names; name < names + total; name += strlen(name) + 1) {
        if (strncmp(name, "user.", strlen("user.")) && strcmp(name, "security.capability"))
            continue;
        ssize_t length = fgetxattr(fd, name, value, sizeof value);
        if (length < 0) continue;
        buffer_append(into, name, strlen(name) + 1);
        buffer_append(into, &(uint32_t){(uint32_t)length}, sizeof(uint32_t));
        buffer_append(into, value, (size_t)length);
    }
}

static uint32_t flags;

static bool gather_one(int directory, const char *leaf, char *name, const struct stat *info) {
    static char link[PATH_MAX];
    struct delivery each = {.name = name, .target = "", .content = -1};
    struct buffer attributes = {0};
    char *earlier = NULL;
    if (S_ISREG(info->st_mode) && info->st_nlink > 1 && !(flags & PARCEL_LOOSE))
        earlier = earlier_name(info, name);
    if (earlier) {
        each.target = earlier;
    } else if (S_ISLNK(info->st_mode)) {
        ssize_t length = readlinkat(directory, leaf, link, sizeof link - 1);
        if (length < 0) fail_at(name);
        link[length] = 0;
        each.target = link;
    } else if (S_ISREG(info->st_mode) || S_ISDIR(info->st_mode)) {
        if ((each.content = openat(directory, leaf, O_RDONLY | O_NOFOLLOW)) < 0) fail_at(name);
        read_attributes(each.content, &attributes);
    }
    each.attributes = attributes.data;
    each.parcel = (struct parcel){
        .mode = info->st_mode,
        .uid = info->st_uid,
        .gid = info->st_gid,
        .flags = flags,
        .name_length = (uint32_t)strlen(name),
        .target_length = (uint32_t)strlen(each.target),
        .attributes_length = attributes.length,
        .size = S_ISREG(info->st_mode) && !earlier ? (uint64_t)info->st_size : 0,
        .seconds = info->st_mtim.tv_sec,
        .nanoseconds = info->st_mtim.tv_nsec,
    };
    deliver(&each);
    close_fd(&each.content);
    buffer_free(&attributes);
    return S_ISDIR(info->st_mode);
}

static void carry_out(const char *letters, const char *path, const char *given_name) {
    char found[PATH_MAX], name[PATH_MAX];
    struct stat info;
    int fd = open_inside(path, strchr(letters, 'f') ? O_PATH : INSPECT);
    if (fstat(fd, &info)) fail_at(path);
    locate(fd, found);
    close(fd);
    join(name, given_name, "");
    /* Another source begins, which may overwrite the names that have been noted. */
    if (!*name) {
        tdestroy(linked_files, free);
        linked_files = NULL;
    }
    flags = (strchr(letters, 'l') ? PARCEL_LOOSE : 0) | (strchr(letters, 'p') ? PARCEL_PARENT : 0);
    if (gather_one(AT_FDCWD, found, name, &info) && strchr(letters, 'r'))
        walk(AT_FDCWD, found, name, UINT_MAX, gather_one);
}

void gather_from(const char *origin, void (*receiver)(const struct delivery *)) {
    open_origin(origin);
    deliver = receiver;
    char *words[3] = {0};
    size_t sizes[3] = {0};
    for (size_t i = 0; getdelim(&words[i], &sizes[i], 0, stdin) > 0; i = (i + 1) % COUNT(words))
        if (i == COUNT(words) - 1) carry_out(words[0], words[1], words[2]);
}

static void send_parcel(const struct delivery *each) {
    static char small[SMALL_FILE_BYTES];
    uint64_t left = each->parcel.size;
    fwrite(&each->parcel, sizeof each->parcel, 1, stdout);
    fputs(each->name, stdout);
    fputs(each->target, stdout);
    fwrite(each->attributes, 1, each->parcel.attributes_length, stdout);
    errno = ESTALE;
    if (left && left <= sizeof small) {
        if (read(each->content, small, left) != (ssize_t)left) fail_at(each->name);
        fwrite(small, 1, left, stdout);
        return;
    }
    if (left && fflush(stdout)) fail_at("the output");
    for (ssize_t sent; left; left -= (uint64_t)sent)
        if ((sent = sendfile(STDOUT_FILENO, each->content, NULL, left)) <= 0) fail_at(each->name);
}

void gather(char **arguments) {
    static char buffer[256 << 10];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    gather_from(arguments[0], send_parcel);
    fwrite(&(struct parcel){0}, sizeof(struct parcel), 1, stdout);
}
