/* A library that QEMU preloads, so that the holes of a privately mapped file are anonymous memory.
 *
 * A restored machine maps its dump, which lies in a tmpfs. There, touching a hole allocates a page
 * of the file, which is never given back. So all new memory would cost twice, and saving the
 * machine again would fill the file. What QEMU reads is the same either way.
 */
#include <stdbool.h>
#include <stddef.h>

/* It is built without a C library, and finds these in QEMU's. */
typedef long off_t;
void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);
off_t lseek(int fd, off_t offset, int whence);
enum { SEEK_DATA = 3, SEEK_HOLE = 4, MAP_PRIVATE = 0x02, MAP_FIXED = 0x10, MAP_ANONYMOUS = 0x20 };
#define MAP_FAILED ((void *)-1)

/* Each hole takes two of the 65,530 mappings that Linux allows a process. */
#define MOST_HOLES 8192
#define PAGE_BYTES 4096

struct mapping {
    char *address;
    int protection, fd;
    off_t start, end;
};

/* Moves `from` and `to` on to the next hole that has at least `least` bytes. */
static bool next_hole(const struct mapping *mapping, off_t least, off_t *from, off_t *to) {
    do {
        *from = lseek(mapping->fd, *to, SEEK_HOLE);
        if (*from < 0 || *from >= mapping->end) return false;
        *to = lseek(mapping->fd, *from, SEEK_DATA);
        if (*to < 0 || *to > mapping->end) *to = mapping->end;
    } while (*to - *from < least);
    return true;
}

static bool has_too_many_holes(const struct mapping *mapping, off_t least) {
    int count = 0;
    for (off_t from, to = mapping->start; next_hole(mapping, least, &from, &to);)
        if (++count > MOST_HOLES) return true;
    return false;
}

static bool cover_holes(const struct mapping *mapping) {
    off_t least = PAGE_BYTES;
    while (has_too_many_holes(mapping, least)) least *= 2;
    for (off_t from, to = mapping->start; next_hole(mapping, least, &from, &to);)
        if (mmap(mapping->address + (from - mapping->start), (size_t)(to - from),
                 mapping->protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
            return false;
    return true;
}

/* QEMU calls mmap by this name. It maps a machine's memory over a range that it has reserved. */
void *mmap64(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    char *mapped = mmap(address, size, protection, flags, fd, offset);
    if (mapped == MAP_FAILED || fd < 0 || flags != (MAP_PRIVATE | MAP_FIXED)) return mapped;
    struct mapping mapping = {mapped, protection, fd, offset, offset + (off_t)size};
    return cover_holes(&mapping) ? mapped : MAP_FAILED;
}
