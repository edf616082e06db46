#include "segments.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <unistd.h>

#include "util.h"

struct segment {
    int id;
    uid_t maker;
    uint64_t bytes;
};

/* Adds the segments to `found`, and returns how much memory they hold. */
static uint64_t list_unattached(uid_t maker, struct buffer *found) {
    FILE *table = fopen("/proc/sysvipc/shm", "re");
    uint64_t total = 0;
    for (char line[512]; table && fgets(line, sizeof line, table);) {
        struct segment each;
        uint64_t attached;
        if (sscanf(line, "%*s %d %*s %*s %*s %*s %" SCNu64 " %*s %*s %u %*s %*s %*s %*s %" SCNu64,
                   &each.id, &attached, &each.maker, &each.bytes) != 4 ||
            attached || (maker != ANY_MAKER && maker != each.maker))
            continue;
        buffer_append(found, &each, sizeof each);
        total += each.bytes;
    }
    if (table) fclose(table);
    return total;
}

static int largest_first(const void *first, const void *second) {
    const struct segment *a = first, *b = second;
    return (a->bytes < b->bytes) - (a->bytes > b->bytes);
}

/* Without CAP_SYS_ADMIN, which a container lacks, root may not remove another user's segment. */
static void remove_as_maker(const struct segment *segment) {
    if (seteuid(segment->maker)) return;
    shmctl(segment->id, IPC_RMID, NULL);
    /* Each change has reset the second to the host's default. */
    if (seteuid(0) || prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L)) die("become root again");
}

void segments_reclaim(uid_t maker, uint64_t limit_bytes) {
    struct buffer found = {0};
    uint64_t held = list_unattached(maker, &found);
    struct segment *next = (void *)found.data;
    if (held) qsort(next, found.length / sizeof *next, sizeof *next, largest_first);
    for (; held > limit_bytes / 4; held -= next++->bytes) remove_as_maker(next);
    buffer_free(&found);
}
