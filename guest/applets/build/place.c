/* Writes parcels into the sandbox's root, by the rules of Docker's COPY and ADD. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../../account.h"
#include "../../util.h"
#include "../applet.h"
#include "build.h"

static char destination[PATH_MAX];
static const char *mode_change;
static struct owner owner;
static bool has_owner, is_linked, is_staging;

/* The directory that the latest parcel went into. Its descriptor is -1 if it is in no layer. */
static struct {
    char asked[PATH_MAX], path[PATH_MAX];
    int fd;
} parent = {.fd = -1};

/* Directories get their times last, since filling one changes them. */
static struct dated {
    struct dated *next;
    struct timespec time;
    char path[];
} *dated;

/* Unlike USER, --chown takes a lone number for the group too. */
static void find_owner(const char *spec) {
    struct account account;
    if (!(has_owner = *spec)) return;
    bool found = account_find(spec, &account);
    errno = ESRCH;
    if (!found) fail_at(spec);
    bool is_number = !spec[strspn(spec, "0123456789")];
    owner = (struct owner){account.uid, is_number ? account.uid : account.gid};
}

static bool is_in_no_layer(const char *path) {
    static const char *const mounted[] = {"/dev", "/proc", "/sys"};
    for (size_t i = 0; i < COUNT(mounted) && !is_staging; i++) {
        size_t length = strlen(mounted[i]);
        if (!strncmp(path, mounted[i], length) && strchr("/", path[length])) return true;
    }
    return false;
}

/* Removes the first part of a path that is not a directory. */
static void clear_the_way(char *path) {
    for (char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        char kept = *end;
        *end = 0;
        bool was_in_the_way = !is_in_no_layer(path) && !unlink(path);
        *end = kept;
        if (was_in_the_way) return;
    }
}

/* Opens a directory, and makes it if it is missing. */
static void enter(const char *directory) {
    if (!strcmp(directory, parent.asked)) return;
    close_fd(&parent.fd);
    strcpy(parent.asked, directory);
    if (is_linked) clear_the_way(parent.asked);
    resolve(directory, parent.path);
    if (is_in_no_layer(parent.path)) return;
    make_directories(parent.path, owner);
    if ((parent.fd = open(parent.path, O_PATH | O_DIRECTORY)) < 0) fail_at(parent.path);
}

/* Enters the directory of an absolute path, and returns the path's last name. */
static const char *enter_parent(char *path) {
    char *slash = strrchr(path, '/');
    *slash = 0;
    enter(slash == path ? "/" : path);
    *slash = '/';
    return slash + 1;
}

static void receive(void *into, size_t size) {
    if (fread(into, 1, size, stdin) == size) return;
    errno = EPIPE;
    fail_at("the files");
}

/* `fd` is -1 for content that is to be dropped. */
static void write_content(int fd, const struct delivery *each, const char *path) {
    static char chunk[256 << 10];
    for (uint64_t left = each->parcel.size; left;) {
        ssize_t length = (ssize_t)MIN(left, sizeof chunk);
        if (each->content < 0) {
            receive(chunk, (size_t)length);
            if (fd >= 0 && !write_all(fd, chunk, (size_t)length)) fail_at(path);
        } else if (fd >= 0 && (length = sendfile(fd, each->content, NULL, left)) <= 0) {
            fail_at(path);
        }
        left -= (uint64_t)length;
    }
}

/* As in Docker, an attribute that cannot be set is left out, unless the disk is full. */
static void write_attributes(const char *path, const struct delivery *each) {
    struct cursor rest = {each->attributes, each->parcel.attributes_length};
    uint32_t length;
    for (char *name; rest.left && (name = take_string(&rest));) {
        if (!take(&rest, &length, sizeof length) || length > rest.left) return;
        if (lsetxattr(path, name, rest.at, length, 0) && errno == EDQUOT) fail_at(path);
        rest.at += length;
        rest.left -= length;
    }
}

/* The owner comes first, since a change of it clears the set-id bits and capabilities. */
static void write_metadata(const char *leaf, const char *path, const struct delivery *each) {
    const struct parcel *parcel = &each->parcel;
    struct owner its = has_owner ? owner : (struct owner){parcel->uid, parcel->gid};
    mode_t mode = parcel->mode;
    if (*mode_change && !(parcel->flags & PARCEL_UNPACKED)) mode = change_mode(mode, mode_change);
    if (fchownat(parent.fd, leaf, its.uid, its.gid, AT_SYMLINK_NOFOLLOW)) {
        if (errno == EINVAL) errno = ERANGE;
        fail_at(path);
    }
    if (!S_ISLNK(mode) && fchmodat(parent.fd, leaf, mode & 07777, 0)) fail_at(path);
    write_attributes(path, each);
    struct timespec time = {parcel->seconds, parcel->nanoseconds};
    if (!S_ISDIR(mode)) {
        utimensat(parent.fd, leaf, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW);
        return;
    }
    struct dated *new = allocate(sizeof *new + strlen(path) + 1);
    *new = (struct dated){dated, time};
    strcpy(new->path, path);
    dated = new;
}

static bool replaces(const struct delivery *each) {
    return is_linked || each->parcel.flags & PARCEL_UNPACKED;
}

static void write_directory(const char *leaf, const char *path, const struct delivery *each) {
    struct stat old;
    if (mkdirat(parent.fd, leaf, 0700)) {
        if (errno != EEXIST || fstatat(parent.fd, leaf, &old, AT_SYMLINK_NOFOLLOW)) fail_at(path);
        if (S_ISDIR(old.st_mode) && each->parcel.flags & PARCEL_PARENT) return;
        /* What the directory holds goes where the link leads. */
        if (S_ISLNK(old.st_mode) && !replaces(each)) return;
        errno = ENOTDIR;
        if (!S_ISDIR(old.st_mode) &&
            (!replaces(each) || unlinkat(parent.fd, leaf, 0) || mkdirat(parent.fd, leaf, 0700)))
            fail_at(path);
    }
    write_metadata(leaf, path, each);
}

/* Returns a descriptor for a file's content, 0 for any other success, or -1. */
static int create(const char *leaf, const struct delivery *each) {
    mode_t mode = each->parcel.mode;
    if (S_ISLNK(mode)) return symlinkat(each->target, parent.fd, leaf);
    if (S_ISFIFO(mode)) return mkfifoat(parent.fd, leaf, 0600);
    if (!*each->target) return openat(parent.fd, leaf, O_WRONLY | O_CREAT | O_EXCL, 0600);
    char first[PATH_MAX];
    join(first, destination, each->target);
    return linkat(AT_FDCWD, first, parent.fd, leaf, 0);
}

static void write_other(const char *leaf, const char *path, const struct delivery *each) {
    int fd = create(leaf, each);
    if (fd < 0 && errno == EEXIST) {
        if (unlinkat(parent.fd, leaf, 0) && !(replaces(each) && remove_at(parent.fd, leaf, true)))
            fail_at(path);
        fd = create(leaf, each);
    }
    if (fd < 0) fail_at(path);
    if (fd) write_content(fd, each, path);
    if (fd && close(fd)) fail_at(path);
    if (fd || !S_ISREG(each->parcel.mode)) write_metadata(leaf, path, each);
}

static void deliver(const struct delivery *each) {
    char asked[PATH_MAX], path[PATH_MAX];
    mode_t mode = each->parcel.mode;
    struct stat info;
    if (!*each->name) return enter(destination);
    bool becomes_destination =
        each->parcel.flags & PARCEL_LOOSE && (lstat(destination, &info) || !S_ISDIR(info.st_mode));
    join(asked, destination, becomes_destination ? "" : each->name);
    const char *leaf = enter_parent(asked);
    join(path, parent.path, leaf);
    /* No image holds devices or sockets. */
    if (is_in_no_layer(path) || S_ISCHR(mode) || S_ISBLK(mode) || S_ISSOCK(mode))
        write_content(-1, each, path);
    else if (S_ISDIR(mode))
        write_directory(leaf, path, each);
    else
        write_other(leaf, path, each);
}

static void begin(char **arguments) {
    char *given = arguments[0];
    size_t length = strlen(given);
    bool is_directory = given[length - 1] == '/';
    if (is_directory && length > 1) given[length - 1] = 0;
    find_owner(arguments[1]);
    mode_change = arguments[2];
    is_linked = *arguments[3] == 'l';
    is_staging = *arguments[3] == 's';
    if (is_linked)
        join(destination, given, "");
    else
        resolve(given, destination);
    errno = EXDEV;
    if (is_in_no_layer(destination)) fail_at(destination);
    if (is_directory) enter(destination);
}

static void finish(void) {
    /* The list has the latest first. Turned round, the latest parcel of a directory wins. */
    struct dated *in_order = NULL;
    for (struct dated *each; (each = dated); in_order = each) {
        dated = each->next;
        each->next = in_order;
    }
    for (struct dated *each = in_order; each; each = each->next)
        utimensat(AT_FDCWD, each->path, (struct timespec[]){each->time, each->time},
                  AT_SYMLINK_NOFOLLOW);
}

void copy(char **arguments) {
    begin(arguments);
    gather_from(arguments[4], deliver);
    finish();
}

static char *receive_text(char *into, size_t room, uint64_t length) {
    errno = ENAMETOOLONG;
    if (length >= room) fail_at(destination);
    receive(into, length);
    into[length] = 0;
    return into;
}

void place(char **arguments) {
    static char buffer[64 << 10], name[PATH_MAX], target[PATH_MAX], extra[MAX_ATTRIBUTES_BYTES];
    setvbuf(stdin, buffer, _IOFBF, sizeof buffer);
    begin(arguments);
    struct delivery each = {.content = -1};
    while (receive(&each.parcel, sizeof each.parcel), each.parcel.mode) {
        each.name = receive_text(name, sizeof name, each.parcel.name_length);
        each.target = receive_text(target, sizeof target, each.parcel.target_length);
        each.attributes = receive_text(extra, sizeof extra, each.parcel.attributes_length);
        deliver(&each);
    }
    finish();
}
