#include "load.h"

#include <fcntl.h>

#include "../cgroupfs.h"
#include "../process.h"
#include "reports.h"

/* As often as Linux takes its own samples. */
#define SAMPLE_MS 5000
/* A sandbox that has used less since the last sample is not searched for active threads. */
#define LEAST_BUSY_MS 50
/* After this many samples of 0, nothing is left of any load. */
#define MOST_MISSED 4000

double load_averages[3];

unsigned load_threads(void) {
    return 1 + (unsigned)cgroupfs_read(PIDS, "pids.current", "");
}

static void add_sample(unsigned active) {
    /* The share of each average that outlasts a sample: e to the power of -5 s over its span. */
    static const double kept[] = {0.9200, 0.9835, 0.9945};
    for (size_t i = 0; i < COUNT(kept); i++)
        load_averages[i] = load_averages[i] * kept[i] + active * (1 - kept[i]);
}

void load_refresh(uint64_t now, uint64_t busy_ms) {
    static uint64_t sampled_ms, sampled_busy_ms;
    uint64_t due = sampled_ms ? (now - sampled_ms) / SAMPLE_MS : 1;
    if (!due) return;
    /* Samples are missed only while the sandbox has no process. */
    for (uint64_t missed = MIN(due - 1, MOST_MISSED); missed; missed--) add_sample(0);
    bool busy = sampled_ms && busy_ms >= sampled_busy_ms + LEAST_BUSY_MS;
    unsigned active = busy ? count_active_threads() : 0;
    add_sample(active);
    sampled_ms = now;
    sampled_busy_ms = busy_ms;

    for (size_t i = 0; i < COUNT(load_averages); i++) report_print("%.2f ", load_averages[i]);
    int last_pid = (int)figure(read_figures(AT_FDCWD, "/proc/sys/kernel/ns_last_pid"), "");
    /* Whoever reads this is running. */
    report_print("%u/%u %d\n", MAX(active, 1), load_threads(), last_pid);
    report_publish("loadavg");
}
