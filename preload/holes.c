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

/* As in host/engines/microvm/holes.py, which sees to it that a dump has no more. */
#define MOST_HOLES 16384

static bool cover_holes(char *address, int protection, int fd, off_t start, off_t end) {
    off_t to = start;
    for (int count = 0; count < MOST_HOLES; count++) {
        off_t from = lseek(fd, to, SEEK_HOLE);
        if (from < 0 || from >= end) break;
        to = lseek(fd, from, SEEK_DATA);
        if (to < 0 || to > end) to = end;
        if (mmap(address + (from - start), (size_t)(to - from), protection,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
            return false;
    }
    return true;
}

/* QEMU calls mmap by this name. It maps a machine's memory over a range that it has reserved. */
void *mmap64(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    char *mapped = mmap(address, size, protection, flags, fd, offset);
    if (mapped == MAP_FAILED || fd < 0 || flags != (MAP_PRIVATE | MAP_FIXED)) return mapped;
    return cover_holes(mapped, protection, fd, offset, offset + (off_t)size) ? mapped : MAP_FAILED;
}
