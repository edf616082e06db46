/* These look up and become the sandbox's users. Only children of the guest call them: the files are
 * the sandbox's, and reading one could block for ever. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

struct account {
    uid_t uid;
    gid_t gid;
    const char *name; /* NULL for a uid that /etc/passwd lacks */
    const char *home;
};

/* Looks up `user` or `user:group`, each a name or a number. */
bool account_find(const char *spec, struct account *account);
/* Takes on the account's ids. A confined user is never root, and cannot become another. Any other
 * joins group 0, whose members /proc shows every process. */
bool account_become(const struct account *account, bool confined, bool on_terminal);

/* Changes whose rights to files apply, and keeps the process hidden from the sandbox. */
void access_files_as(uid_t uid, gid_t gid);
