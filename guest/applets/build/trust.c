/* Lends the gateway's CAs to the image's trust stores for the time of one command. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../../keystore.h"
#include "../../pem.h"
#include "../applet.h"
#include "build.h"

void lend_trust(char **arguments) {
    char *cas = NULL;
    size_t size = 0;
    FILE *file = *arguments[0] ? fopen(arguments[0], "r") : NULL;
    if (*arguments[0] && (!file || getdelim(&cas, &size, 0, file) < 0)) fail_at(arguments[0]);
    for (char **path = arguments + 1; *path; path++) {
        struct stat old;
        if (stat(*path, &old)) continue;
        bool is_javas = !strcmp(strrchr(*path, '/'), "/cacerts");
        (is_javas ? keystore_update : bundle_update)(*path, cas ? cas : "");
        /* The store is a new file, which must differ from the old one in nothing else. */
        if (!chown(*path, old.st_uid, old.st_gid)) chmod(*path, old.st_mode & 07777);
        utimensat(AT_FDCWD, *path, (struct timespec[]){old.st_atim, old.st_mtim}, 0);
    }
}
