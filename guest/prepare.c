#include "prepare.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "account.h"
#include "etc.h"
#include "jvm.h"
#include "keystore.h"
#include "link.h"
#include "nss.h"
#include "pem.h"

struct step {
    char *verb, *path, *text;
};

static void try_making_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0755);
    }
}

/* The directory appears with its owner. A snapshot or a kill may come at any step, and no later
 * session mends a directory that exists. */
static void make_working_directory(char *path, const char *user) {
    if (!access(path, F_OK)) return;
    try_making_parents(path);
    char draft[PATH_MAX];
    snprintf(draft, sizeof draft, "%s/.pinfold-directory", dirname(strdupa(path)));
    rmdir(draft);
    if (mkdir(draft, 0755)) return;
    struct account account;
    if (!account_find(user, &account)) account = (struct account){0};
    if (chown(draft, account.uid, account.gid) || rename(draft, path)) rmdir(draft);
}

/* Like the working directory, it gets its mode in the step that makes it. */
static void make_tmp(void) {
    mode_t mask = umask(0);
    mkdir("/tmp", 01777);
    umask(mask);
}

/* Replaces whatever is at `path`, even a symlink: many images link resolv.conf elsewhere. */
static void place(char *path, const struct buffer *content) {
    if (!content->length) {
        unlink(path);
        return;
    }
    const char *old = etc_load(path);
    if (!old || !*old) try_making_parents(path);
    etc_store(path, content);
}

static void place_link(char *path, const char *target) {
    char old[PATH_MAX] = "";
    if (readlink(path, old, sizeof old - 1) > 0 && !strcmp(old, target)) return;
    unlink(path);
    for (int tries = 2; tries-- && symlink(target, path);) try_making_parents(path);
}

static void remove_surplus(const char *pattern, int number) {
    const char *star = strchr(pattern, '*');
    char path[PATH_MAX];
    if (!star) return;
    do snprintf(path, sizeof path, "%.*s%d%s", (int)(star - pattern), pattern, number++, star + 1);
    while (!unlink(path));
}

static bool take_step(struct cursor *payload, struct step *step) {
    return (step->verb = take_string(payload)) && (step->path = take_string(payload)) &&
           (step->text = take_string(payload));
}

static bool is(const struct step *step, const char *verb) {
    return !strcmp(step->verb, verb);
}

static void carry_out(const struct step *step, const char *user, const char *directory,
                      const char *cas) {
    char *path = step->path;
    struct buffer text = {.data = step->text, .length = strlen(step->text)}, decoded = {0};
    if (is(step, "file") || (is(step, "default") && access(path, F_OK))) {
        place(path, &text);
    } else if (is(step, "sudoers")) {
        place(path, &text);
        chmod(path, 0440);
    } else if (is(step, "program")) {
        place(path, &text);
        chmod(path, 0755);
    } else if (is(step, "base64")) {
        base64_decode(step->text, &decoded);
        place(path, &decoded);
    } else if (is(step, "link")) {
        place_link(path, step->text);
    } else if (is(step, "surplus")) {
        remove_surplus(path, atoi(step->text));
    } else if (is(step, "bundle") && !access(path, F_OK)) {
        bundle_update(path, cas);
        if (access(step->text, F_OK)) place_link(step->text, path);
    } else if (is(step, "keystore")) {
        keystore_update(path, cas);
    } else if (is(step, "nss")) {
        nss_add_module(user, directory, step->text);
    }
}

bool prepare_files(struct cursor payload) {
    char *user = take_string(&payload), *directory = take_string(&payload);
    char *cas = take_string(&payload);
    if (!cas) return false;
    struct step step;
    bool has_bundle = false;
    for (struct cursor steps = payload; take_step(&steps, &step);) {
        if (is(&step, "bundle")) has_bundle = has_bundle || !access(step.path, F_OK);
        if (is(&step, "jvms")) jvms_trust(cas);
    }
    pid_t helper = fork_helper();
    if (helper < 0) return false;
    if (helper) {
        link_answer(PREPARED, has_bundle ? 0 : ENOENT);
        await_helper(helper);
        return true;
    }

    make_tmp();
    make_working_directory(directory, user);
    while (take_step(&payload, &step)) carry_out(&step, user, directory, cas);
    _exit(0);
}
