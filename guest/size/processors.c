#include "processors.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "../cgroupfs.h"
#include "reports.h"

#define MS_PER_TICK 10

static cpu_set_t ours;
static unsigned count;
static uint64_t user_ms, system_ms, idle_ms, earlier_user_ms, earlier_system_ms;

void processors_carry_over(void) {
    earlier_user_ms = user_ms;
    earlier_system_ms = system_ms;
}

uint64_t processors_busy_ms(void) {
    return user_ms + system_ms;
}

static bool is_ours(size_t number) {
    return CPU_ISSET(number, &ours);
}

/* Lists them as the kernel does, such as "0-3,8". */
static void publish_list(void) {
    const char *comma = "";
    for (size_t number = 0; number < CPU_SETSIZE; number++) {
        if (!is_ours(number)) continue;
        size_t first = number;
        while (is_ours(number + 1)) number++;
        report_print("%s%zu", comma, first);
        if (number > first) report_print("-%zu", number);
        comma = ",";
    }
    report_print("\n");
    report_publish("online");
}

/* A processor has a topology only while it is online, and programs count cores by that. */
static void link_topologies(const cpu_set_t *before) {
    for (size_t number = 0; number < CPU_SETSIZE; number++) {
        if (is_ours(number) == !!CPU_ISSET(number, before)) continue;
        char name[16], target[32];
        snprintf(name, sizeof name, "cpu%zu", number);
        snprintf(target, sizeof target, "../.machine/%s", name);
        if (is_ours(number))
            symlinkat(target, reports_directory, name);
        else
            unlinkat(reports_directory, name, 0);
    }
}

/* Repeats the lines of the host's first processor, as a core of its own in a single socket. */
static void print_description(const char *model, size_t number) {
    const struct {
        const char *key;
        size_t value;
    } own[] = {{"processor\t", number}, {"core id\t", number}, {"apicid\t", number},
               {"physical id\t", 0},    {"siblings\t", count}, {"initial apicid\t", number},
               {"cpu cores\t", count}};
    for (const char *line = model, *end; (end = strchr(line, '\n')); line = end + 1) {
        size_t i = 0;
        while (i < COUNT(own) && strncmp(line, own[i].key, strlen(own[i].key))) i++;
        if (i < COUNT(own))
            report_print("%.*s: %zu\n", (int)strcspn(line, ":"), line, own[i].value);
        else
            report_print("%.*s\n", (int)(end - line), line);
    }
    report_print("\n");
}

static void publish_descriptions(void) {
    const char *model = read_figures(AT_FDCWD, MACHINE "cpuinfo");
    for (size_t number = 0; number < CPU_SETSIZE; number++)
        if (is_ours(number)) print_description(model, number);
    report_publish("cpuinfo");
}

static void follow_affinity(void) {
    cpu_set_t before = ours;
    if (sched_getaffinity(0, sizeof ours, &ours) || CPU_EQUAL(&ours, &before)) return;
    count = (unsigned)CPU_COUNT(&ours);
    link_topologies(&before);
    publish_descriptions();
    publish_list();
}

/* No time may run backwards, or programs that take differences would show nonsense. */
static void read_times(uint64_t now) {
    static uint64_t last_ms, offered_ms;
    bool v2 = cgroupfs_is_v2();
    const char *text = v2 ? read_figures(cgroupfs_directory(CPU), "cpu.stat")
                          : read_figures(AT_FDCWD, "/sys/fs/cgroup/cpuacct/cpuacct.stat");
    uint64_t user = v2 ? figure(text, "user_usec ") / 1000 : figure(text, "user ") * MS_PER_TICK;
    uint64_t system =
        v2 ? figure(text, "system_usec ") / 1000 : figure(text, "system ") * MS_PER_TICK;
    user_ms = MAX(user_ms, earlier_user_ms + user);
    system_ms = MAX(system_ms, earlier_system_ms + system);
    if (last_ms) offered_ms += (now - last_ms) * count;
    last_ms = now;
    if (offered_ms > idle_ms + processors_busy_ms()) idle_ms = offered_ms - processors_busy_ms();
}

static void print_times(unsigned shares) {
    uint64_t unit = MS_PER_TICK * shares;
    report_print(" %" PRIu64 " 0 %" PRIu64 " %" PRIu64 " 0 0 0 0 0 0\n", user_ms / unit,
                 system_ms / unit, idle_ms / unit);
}

/* It is the host's, since the start of each process is counted from there. */
static long boot_time(void) {
    struct timespec now, since_boot;
    clock_gettime(CLOCK_REALTIME, &now);
    clock_gettime(CLOCK_BOOTTIME, &since_boot);
    return now.tv_sec - since_boot.tv_sec - (now.tv_nsec < since_boot.tv_nsec);
}

/* No cgroup counts these, so only those of the guest and of finished processes are known. */
static long context_switches(void) {
    struct rusage own, finished;
    getrusage(RUSAGE_SELF, &own);
    getrusage(RUSAGE_CHILDREN, &finished);
    return own.ru_nvcsw + own.ru_nivcsw + finished.ru_nvcsw + finished.ru_nivcsw;
}

/* Cgroup v2 does not say which processor the time was spent on, so each gets an equal share. */
static void publish_times(void) {
    report_print("cpu ");
    print_times(1);
    for (size_t number = 0, left = count; left; number++) {
        if (!is_ours(number)) continue;
        report_print("cpu%zu", number);
        print_times(count);
        left--;
    }
    /* The only interrupts that can be put down to a sandbox are the ticks of its time. */
    report_print("intr %" PRIu64 "\nctxt %ld\nbtime %ld\n",
                 (processors_busy_ms() + idle_ms) / MS_PER_TICK, context_switches(), boot_time());
    report_print("processes 0\nprocs_running 1\nprocs_blocked 0\nsoftirq 0 0 0 0 0 0 0 0 0 0 0\n");
    report_publish("stat");
}

void processors_refresh(uint64_t now) {
    follow_affinity();
    read_times(now);
    publish_times();
}
