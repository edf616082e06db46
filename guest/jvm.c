#include "jvm.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "account.h"
#include "keystore.h"
#include "loop.h"
#include "util.h"

#define PREFIX "hsperfdata_"
#define MAX_DIRECTORIES 32
#define MAX_JVMS 256
/* After a look comes a pause this many times as long, so that a busy /tmp costs little. */
#define PAUSE_FACTOR 10

struct jvms {
    pid_t pids[MAX_JVMS];
    size_t count;
};

static char *trusted;
static int signals = -1;
static int watches[MAX_DIRECTORIES];
static size_t watch_count;
static struct jvms known;
static bool changed;
static uint64_t next_look_ms;

/* Opens a directory to be read. The next file that is made in it raises SIGIO. */
static DIR *watch(int parent, const char *path) {
    if (watch_count == MAX_DIRECTORIES) return NULL;
    int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0) return NULL;
    /* Closing any copy of the descriptor would end the watch, so the reader gets its own. */
    fcntl(watches[watch_count++] = fd, F_NOTIFY, DN_CREATE);
    return fdopendir(openat(fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

static void list_in(DIR *directory, struct jvms *found) {
    for (struct dirent *entry; found->count < MAX_JVMS && (entry = readdir(directory));) {
        pid_t pid = atoi(entry->d_name);
        /* A JVM that was killed leaves its file behind. */
        if (pid > 0 && !kill(pid, 0)) found->pids[found->count++] = pid;
    }
    closedir(directory);
}

static void watch_and_list(struct jvms *found) {
    while (watch_count) close(watches[--watch_count]);
    DIR *tmp = watch(AT_FDCWD, "/tmp"), *of_user;
    if (!tmp) return;
    for (struct dirent *entry; (entry = readdir(tmp));)
        if (!strncmp(entry->d_name, PREFIX, strlen(PREFIX)) &&
            (of_user = watch(dirfd(tmp), entry->d_name)))
            list_in(of_user, found);
    closedir(tmp);
}

static void visit_stores_of(pid_t pid, void (*visit)(const char *store)) {
    /* The last is where a JDK 8 has it. */
    static const char *const stores[] = {"lib/security/cacerts", "lib/security/jssecacerts",
                                         "jre/lib/security/cacerts"};
    char path[PATH_MAX + 32], program[PATH_MAX] = "";
    struct stat process;
    snprintf(path, sizeof path, "/proc/%d", pid);
    if (stat(path, &process)) return;
    /* Without CAP_SYS_PTRACE, only a process's own user may see its program. */
    access_files_as(process.st_uid, process.st_gid);
    ssize_t length = readlink(strcat(path, "/exe"), program, sizeof program - 1);
    access_files_as(0, 0);
    if (length <= 0) return;
    *strrchr(program, '/') = 0;
    for (size_t i = 0; i < COUNT(stores); i++) {
        snprintf(path, sizeof path, "%s/../%s", program, stores[i]);
        visit(path);
    }
}

static void update(const char *store) {
    keystore_update(store, trusted);
}

static bool is_known(pid_t pid) {
    for (size_t i = 0; i < known.count; i++)
        if (known.pids[i] == pid) return true;
    return false;
}

static void serve_new(const struct jvms *found) {
    for (size_t i = 0; i < found->count; i++) {
        if (is_known(found->pids[i])) continue;
        pid_t helper = fork_helper();
        if (helper > 0) await_helper(helper);
        if (helper) continue;
        visit_stores_of(found->pids[i], update);
        _exit(0);
    }
    known = *found;
}

static void on_change(void *unused) {
    struct signalfd_siginfo info;
    changed |= read(signals, &info, sizeof info) > 0;
}

void jvms_trust(const char *cas) {
    free(trusted);
    changed = (trusted = strdup(cas));
    if (signals >= 0) return;
    sigset_t io;
    sigemptyset(&io);
    sigaddset(&io, SIGIO);
    sigprocmask(SIG_BLOCK, &io, NULL);
    signals = signalfd(-1, &io, SFD_NONBLOCK | SFD_CLOEXEC);
}

void jvms_drop_watches(void) {
    while (watch_count) close(watches[--watch_count]);
    changed = true;
}

/* A look is timed by the processor, or a busy machine would stretch the pause. */
static uint64_t processor_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (uint64_t)time.tv_sec * 1000 + (uint64_t)time.tv_nsec / 1000000;
}

uint64_t jvms_advance(void) {
    if (!trusted) return UINT64_MAX;
    if (changed && now_ms() >= next_look_ms) {
        struct jvms found = {0};
        uint64_t before = processor_ms();
        watch_and_list(&found);
        serve_new(&found);
        next_look_ms = now_ms() + PAUSE_FACTOR * (processor_ms() - before);
        changed = false;
    }
    loop_watch(signals, POLLIN, on_change, NULL);
    return changed ? next_look_ms : UINT64_MAX;
}

uint64_t jvms_visit_new(void (*visit)(const char *store)) {
    struct jvms found = {0};
    uint64_t before = processor_ms();
    watch_and_list(&found);
    for (size_t i = 0; i < found.count; i++)
        if (!is_known(found.pids[i])) visit_stores_of(found.pids[i], visit);
    known = found;
    return PAUSE_FACTOR * (processor_ms() - before);
}
