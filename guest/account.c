#include "account.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* It grants nothing. By it, the sudo of host/images/builtin/account.py knows of a terminal. */
#define TERMINAL_GROUP "on-terminal"
#define MAX_GROUPS 1024
#define MAX_FILE_BYTES (16 << 20)

/* Says whether an account file is safe to read. With a FIFO in its place a lookup would never
 * return, and not even root could get in to mend it. */
static bool is_plain(const char *path) {
    struct stat info;
    return !stat(path, &info) && S_ISREG(info.st_mode) && info.st_size < MAX_FILE_BYTES;
}

static bool parse_id(const char *text, unsigned *id) {
    size_t digits = strspn(text, "0123456789");
    if (!digits || digits > 9 || text[digits]) return false;
    *id = (unsigned)atoi(text);
    return true;
}

static bool find_user(const char *user, struct account *account) {
    unsigned uid = 0;
    bool numeric = parse_id(user, &uid);
    const struct passwd *known = NULL;
    if (is_plain("/etc/passwd")) known = numeric ? getpwuid(uid) : getpwnam(user);
    if (known)
        *account = (struct account){known->pw_uid, known->pw_gid, known->pw_name, known->pw_dir};
    else
        *account = (struct account){.uid = uid, .home = "/"};
    return known || numeric || !strcmp(user, "root");
}

static bool find_group(const char *group, gid_t *gid) {
    if (parse_id(group, gid)) return true;
    const struct group *known = is_plain("/etc/group") ? getgrnam(group) : NULL;
    if (known) *gid = known->gr_gid;
    return known;
}

bool account_find(const char *spec, struct account *account) {
    char user[256];
    snprintf(user, sizeof user, "%s", spec);
    char *group = strchr(user, ':');
    if (group) *group++ = 0;
    bool found = find_user(user, account) && (!group || find_group(group, &account->gid));
    errno = ENOENT;
    return found;
}

bool account_become(const struct account *account, bool confined, bool on_terminal) {
    errno = EPERM;
    if (confined && (!account->uid || prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L))) return false;
    gid_t groups[MAX_GROUPS + 2] = {account->gid};
    int count = MAX_GROUPS;
    if (!account->name || !is_plain("/etc/group") ||
        getgrouplist(account->name, account->gid, groups, &count) < 0)
        count = 1;
    if (!confined && account->gid) groups[count++] = 0;
    if (!confined && on_terminal && find_group(TERMINAL_GROUP, &groups[count])) count++;
    return !setgroups((size_t)count, groups) && !setgid(account->gid) && !setuid(account->uid);
}

void access_files_as(uid_t uid, gid_t gid) {
    setfsgid(gid);
    setfsuid(uid);
    /* The change has reset this to the host's default. */
    prctl(PR_SET_DUMPABLE, 0L, 0L, 0L, 0L);
}
