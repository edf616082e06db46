#include "bind.h"

#include <ctype.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "etc.h"

#define MARK " # set by pinfold\n"

static bool bound;

bool session_is_bound(void) {
    return bound;
}

static void write_hostname(const char *hostname) {
    struct buffer new = {0};
    append_text(&new, hostname);
    append_text(&new, "\n");
    if (etc_load("/etc/hostname")) etc_store("/etc/hostname", &new);
    buffer_free(&new);
}

/* Where ::1 is localhost too, a server binds that, while a client that asks for usable addresses,
 * as Node does, gets only 127.0.0.1, since eth0 has no IPv6. So ::1 gets its other usual name. */
static void append_hosts_line(struct buffer *hosts, const char *line, size_t length) {
    const char *name = memmem(line, length, "localhost", strlen("localhost"));
    bool renames = name && !strncmp(line, "::1", 3) && isblank(line[3]) && isblank(name[-1]) &&
                   strchr(" \t\n", name[strlen("localhost")]);
    size_t before = renames ? (size_t)(name - line) : 0;
    buffer_append(hosts, line, before);
    if (renames) append_text(hosts, "ip6-");
    buffer_append(hosts, line + before, length - before);
}

/* Puts the hostname first in /etc/hosts, in place of an earlier session's. */
static void write_hosts(const char *hostname) {
    const char *old = etc_load("/etc/hosts");
    if (!old) return;
    struct buffer new = {0};
    if (!strstr(old, "localhost") || !strstr(old, "127.0.0.1"))
        append_text(&new, "127.0.0.1 localhost\n");
    append_text(&new, "127.0.1.1 ");
    append_text(&new, hostname);
    append_text(&new, MARK);
    for (const char *line = old; *line;) {
        size_t length = strcspn(line, "\n");
        length += line[length] == '\n';
        if (!memmem(line, length, MARK, strlen(MARK))) append_hosts_line(&new, line, length);
        line += length;
    }
    etc_store("/etc/hosts", &new);
    buffer_free(&new);
}

void bind_rename(const char *hostname) {
    write_hostname(hostname);
    write_hosts(hostname);
}

bool bind_session(struct cursor payload) {
    const char *hostname = take_string(&payload);
    struct utsname names;
    if (bound || !hostname || uname(&names)) return false;
    /* A container's guest may not set the name, so the host already has. */
    if (strcmp(names.nodename, hostname) && sethostname(hostname, strlen(hostname))) return false;
    bind_rename(hostname);
    return bound = true;
}
