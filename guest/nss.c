#include "nss.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "account.h"
#include "etc.h"

#define MAX_HOMES 64
/* Chromium takes the first if it exists, and since version 146 otherwise makes the second. */
#define DATABASE ".pki/nssdb"
#define NEWER_DATABASE ".local/share/pki/nssdb"

static struct stat working_directory;

static void add_in_current_directory(const char *module, bool may_make) {
    if (!access(DATABASE, F_OK) || chdir(NEWER_DATABASE)) {
        if (may_make) mkdir(".pki", 0700);
        if (may_make) mkdir(DATABASE, 0700);
        if (chdir(DATABASE)) return;
    }
    const char *old = etc_load("pkcs11.txt");
    if (!old || strstr(old, module)) return;
    int fd = open("pkcs11.txt", O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK, 0600);
    /* An empty line ends each entry. */
    dprintf(fd, "%s%s\n", *old ? "\n" : "", module);
    close_fd(&fd);
}

/* It acts as the home's owner, who may have put links anywhere in it. */
static void add_in(const char *home, const char *module) {
    struct stat info;
    if (!strcmp(home, "/") || chdir(home) || stat(".", &info)) return;
    access_files_as(info.st_uid, info.st_gid);
    /* A database made among a project's files would show as a change to them. */
    add_in_current_directory(module, info.st_dev != working_directory.st_dev ||
                                         info.st_ino != working_directory.st_ino);
    access_files_as(0, 0);
}

void nss_add_module(const char *user, const char *directory, const char *module) {
    struct account account;
    stat(directory, &working_directory);
    if (account_find(user, &account)) add_in(account.home, module);
    add_in("/root", module);
    add_in("/etc/skel", module);
    DIR *homes = opendir("/home");
    if (!homes) return;
    struct dirent *entry;
    for (int i = 0; i < MAX_HOMES && (entry = readdir(homes)); i++) {
        char home[sizeof "/home/" + sizeof entry->d_name];
        snprintf(home, sizeof home, "/home/%s", entry->d_name);
        if (*entry->d_name != '.') add_in(home, module);
    }
    closedir(homes);
}
