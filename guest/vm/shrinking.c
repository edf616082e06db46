/* A dump leaves out the pages that are all zeroes, but the kernel frees a page as it is.
 *
 * Clearing every free page would make the host provide those that were never used. The kernel hands
 * out first what was freed last, so it is enough to take as much as the sandbox has given back.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../util.h"
#include "vm.h"

#define PAGE_BYTES 4096
#define STEP_BYTES (4u << 20)
#define PATIENCE_MS 10000

static uint64_t number_in(int fd) {
    char text[32] = {0};
    return pread(fd, text, sizeof text - 1, 0) > 0 ? strtoull(text, NULL, 10) : 0;
}

static bool has_memory_to_spare(void) {
    struct sysinfo info;
    return !sysinfo(&info) && info.freeram > info.totalram / 16;
}

/* The kernel clears each page that it hands out. */
static void take_pages(uint64_t bytes, uint64_t deadline) {
    for (size_t step; bytes && now_ms() < deadline && has_memory_to_spare(); bytes -= step)
        mmap(NULL, step = MIN(bytes, STEP_BYTES), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}

/* Each processor keeps a list of the pages that it has freed, from which only it can take. */
static void take_pages_of_processors(uint64_t deadline) {
    FILE *zones = fopen("/proc/zoneinfo", "re");
    unsigned processor = 0;
    uint64_t pages;
    for (char line[256]; zones && fgets(line, sizeof line, zones);) {
        sscanf(line, " cpu: %u", &processor);
        if (sscanf(line, " count: %" SCNu64, &pages) != 1) continue;
        cpu_set_t only = {0};
        CPU_SET(processor, &only);
        if (!sched_setaffinity(0, sizeof only, &only)) take_pages(pages * PAGE_BYTES, deadline);
    }
}

/* It runs in a child, which is the first to go if memory runs out all the same. */
static void clear_free_pages(uint64_t bytes) {
    write_text(AT_FDCWD, "/proc/self/oom_score_adj", "1000");
    uint64_t deadline = now_ms() + PATIENCE_MS;
    take_pages_of_processors(deadline);
    take_pages(bytes, deadline);
}

void shrink_memory(void) {
    /* A write starts the peak afresh, for that descriptor alone. */
    static int peak = -1, current = -1;
    if (peak < 0) peak = open("/sys/fs/cgroup/work/memory.peak", O_RDWR | O_CLOEXEC);
    if (current < 0) current = open("/sys/fs/cgroup/work/memory.current", O_RDONLY | O_CLOEXEC);
    write_text(AT_FDCWD, "/proc/sys/vm/drop_caches", "1");
    uint64_t most = number_in(peak), used = number_in(current);
    pid_t child = fork();
    if (!child) {
        clear_free_pages(most - MIN(most, used));
        _exit(0);
    }
    if (child > 0) waitpid(child, NULL, 0);
    write_all(peak, "reset", 5);
}
