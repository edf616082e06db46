/* Lends the gateway's CAs to the image's trust stores for the time of one command. */
#include <fcntl.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../jvm.h"
#include "../../keystore.h"
#include "../../pem.h"
#include "../applet.h"
#include "build.h"

static char *cas = "";
static void *lent_stores;

static void read_cas(const char *path) {
    size_t size = 0;
    FILE *file = fopen(path, "r");
    cas = NULL;
    if (!file || getdelim(&cas, &size, 0, file) < 0) fail_at(path);
}

void lend_trust(char **arguments) {
    if (*arguments[0]) read_cas(arguments[0]);
    for (char **path = arguments + 1; *path; path++) {
        struct stat old;
        if (stat(*path, &old)) continue;
        bool is_javas = !strcmp(strrchr(*path, '/'), "/cacerts");
        (is_javas ? keystore_update : bundle_update)(*path, cas);
        /* The store is a new file, which must differ from the old one in nothing else. */
        if (!chown(*path, old.st_uid, old.st_gid)) chmod(*path, old.st_mode & 07777);
        utimensat(AT_FDCWD, *path, (struct timespec[]){old.st_atim, old.st_mtim}, 0);
    }
}

static int compare_paths(const void *left, const void *right) {
    return strcmp(left, right);
}

static void lend_to(const char *store) {
    char *path = realpath(store, NULL);
    char **noted = path ? tsearch(path, &lent_stores, compare_paths) : NULL;
    if (noted) keystore_update(path, cas);
    if (!noted || *noted != path) free(path);
}

pid_t wait_lending_to_jvms(pid_t child, int *status, const char *cas_path) {
    read_cas(cas_path);
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGIO);
    sigaddset(&awaited, SIGCHLD);
    sigprocmask(SIG_BLOCK, &awaited, NULL);
    pid_t ended;
    while (!(ended = waitpid(child, status, WNOHANG))) {
        usleep((useconds_t)jvms_visit_new(lend_to) * 1000);
        sigwaitinfo(&awaited, NULL);
    }
    return ended;
}

static void take_back(void *path) {
    keystore_update(path, "");
    free(path);
}

void take_back_from_jvms(void) {
    tdestroy(lent_stores, take_back);
}
