#include "memory.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#include "../cgroupfs.h"
#include "reports.h"

/* The kernel takes a lock that all cgroups share to tell what kinds of memory are in use. So it is
 * asked only once the use has moved by a share of the total, or after this much work or time. */
#define SHARES_OF_TOTAL 128
#define KINDS_LAST_BUSY_MS 100
#define KINDS_LAST_MS 2000

enum kind {
    ANONYMOUS,
    CACHED,
    SHARED,
    MAPPED,
    DIRTY,
    WRITEBACK,
    ACTIVE_ANON,
    INACTIVE_ANON,
    ACTIVE_FILE,
    INACTIVE_FILE,
    UNEVICTABLE,
    RECLAIMABLE_SLAB,
    OTHER_SLAB,
    KINDS
};

/* Each kind's line in memory.stat, on cgroup v1 and v2. */
static const char *const keys[KINDS][2] = {
    [ANONYMOUS] = {"total_rss ", "anon "},
    [CACHED] = {"total_cache ", "file "},
    [SHARED] = {"total_shmem ", "shmem "},
    [MAPPED] = {"total_mapped_file ", "file_mapped "},
    [DIRTY] = {"total_dirty ", "file_dirty "},
    [WRITEBACK] = {"total_writeback ", "file_writeback "},
    [ACTIVE_ANON] = {"total_active_anon ", "active_anon "},
    [INACTIVE_ANON] = {"total_inactive_anon ", "inactive_anon "},
    [ACTIVE_FILE] = {"total_active_file ", "active_file "},
    [INACTIVE_FILE] = {"total_inactive_file ", "inactive_file "},
    [UNEVICTABLE] = {"total_unevictable ", "unevictable "},
    [RECLAIMABLE_SLAB] = {NULL, "slab_reclaimable "},
    [OTHER_SLAB] = {NULL, "slab_unreclaimable "},
};

struct memory memory;
static uint64_t kinds[KINDS], machine_total, huge_page;

static uint64_t read_kib(const char *file) {
    return cgroupfs_read(MEMORY, file, "") / 1024;
}

/* Reads `kinds` unless they are recent enough, and says whether it did. */
static bool read_kinds(uint64_t now, uint64_t busy_ms, uint64_t used) {
    static uint64_t expires_ms, expires_busy_ms, used_then;
    uint64_t moved = MAX(used, used_then) - MIN(used, used_then);
    if (now < expires_ms && busy_ms < expires_busy_ms && moved < memory.total / SHARES_OF_TOTAL)
        return false;
    expires_ms = now + KINDS_LAST_MS;
    expires_busy_ms = busy_ms + KINDS_LAST_BUSY_MS;
    used_then = used;

    bool v2 = cgroupfs_is_v2();
    const char *text = read_figures(cgroupfs_directory(MEMORY), "memory.stat");
    for (enum kind each = 0; each < KINDS; each++)
        kinds[each] = keys[each][v2] ? figure(text, keys[each][v2]) / 1024 : 0;
    /* v1 has one figure for the kernel's memory. Where that is large, it is cached names. */
    if (!v2) kinds[RECLAIMABLE_SLAB] = read_kib("memory.kmem.usage_in_bytes");
    return true;
}

static void publish(void) {
    /* The kinds are read apart from the use, and may add up to more. Caches give way then. */
    uint64_t used = memory.total - memory.free, rest = used - MIN(kinds[ANONYMOUS], used);
    uint64_t cached = MIN(kinds[CACHED], rest), slab = MIN(kinds[RECLAIMABLE_SLAB], rest - cached);
    uint64_t files =
        MIN(kinds[ACTIVE_FILE] + kinds[INACTIVE_FILE], cached - MIN(kinds[SHARED], cached));
    const struct {
        const char *name;
        uint64_t kib;
    } lines[] = {
        {"MemTotal:", memory.total},
        {"MemFree:", memory.free},
        {"MemAvailable:", memory.free + files + slab},
        {"Buffers:", 0},
        {"Cached:", cached},
        {"SwapCached:", 0},
        {"Active:", kinds[ACTIVE_ANON] + kinds[ACTIVE_FILE]},
        {"Inactive:", kinds[INACTIVE_ANON] + kinds[INACTIVE_FILE]},
        {"Active(anon):", kinds[ACTIVE_ANON]},
        {"Inactive(anon):", kinds[INACTIVE_ANON]},
        {"Active(file):", kinds[ACTIVE_FILE]},
        {"Inactive(file):", kinds[INACTIVE_FILE]},
        {"Unevictable:", kinds[UNEVICTABLE]},
        {"SwapTotal:", 0},
        {"SwapFree:", 0},
        {"Dirty:", kinds[DIRTY]},
        {"Writeback:", kinds[WRITEBACK]},
        {"AnonPages:", kinds[ANONYMOUS]},
        {"Mapped:", kinds[MAPPED]},
        {"Shmem:", kinds[SHARED]},
        {"KReclaimable:", slab},
        {"Slab:", slab + kinds[OTHER_SLAB]},
        {"SReclaimable:", slab},
        {"SUnreclaim:", kinds[OTHER_SLAB]},
        {"CommitLimit:", memory.total},
        {"Committed_AS:", kinds[ANONYMOUS] + kinds[SHARED]},
        {"Hugepagesize:", huge_page},
    };
    /* No line ever moves, so a program that reads in pieces is not confused by a refresh. */
    int width = MAX(8, snprintf(NULL, 0, "%" PRIu64, memory.total));
    for (size_t i = 0; i < COUNT(lines); i++)
        report_print("%-16s%*" PRIu64 " kB\n", lines[i].name, width, lines[i].kib);
    for (const char *const *name = (const char *[]){"Total:", "Free:", "Rsvd:", "Surp:", NULL};
         *name; name++)
        report_print("HugePages_%-6s%8d\n", *name, 0);
    report_publish("meminfo");
}

void memory_refresh(uint64_t now, uint64_t busy_ms) {
    if (!machine_total) {
        const char *text = read_figures(AT_FDCWD, MACHINE "meminfo");
        machine_total = figure(text, "MemTotal:");
        huge_page = figure(text, "Hugepagesize:");
    }
    bool v2 = cgroupfs_is_v2();
    uint64_t limit = read_kib(v2 ? "memory.max" : "memory.limit_in_bytes");
    uint64_t used = read_kib(v2 ? "memory.current" : "memory.usage_in_bytes");
    if (!limit) return; /* The last report stands until the cgroup can be read again. */

    struct memory before = memory;
    memory.total = MIN(limit, machine_total);
    memory.free = memory.total - MIN(used, memory.total);
    bool kinds_are_new = read_kinds(now, busy_ms, used);
    memory.shared = kinds[SHARED];
    if (kinds_are_new || memory.total != before.total || memory.free != before.free) publish();
}
