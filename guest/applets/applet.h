/* File calls. Each runs as an ordinary process of the sandbox, with the caller's user and limits,
 * so a path can reach only what that user could, and a slow one holds up nothing else.
 *
 * Paths are absolute. On failure an applet writes "ERRNO PATH" to stderr and exits with 1.
 */
#pragma once
#include <stdbool.h>

int run_applet(int argc, char **argv);

/* Each takes the arguments after its verb. A flag is "0" or "1"; SYNC asks for durability. */
void read_file(char **arguments);      /* PATH: its entry, then its bytes up to the end */
void describe(char **arguments);       /* PATH FOLLOW: its entry */
void list_directory(char **arguments); /* PATH: an entry for each name in it */
void pack(char **arguments);           /* PATH: entries with content, for all below it */
void unpack(char **arguments);         /* PATH SYNC: the reverse, from stdin */
void make_directory(char **arguments); /* PATH PARENTS SYNC */
void remove_path(char **arguments);    /* PATH RECURSIVE SYNC */
void claim(char **arguments);          /* PATH USER: give a directory that nobody owns to USER */
void pack_layer(char **arguments);     /* a microVM's changes to its image, as tar */
/* PATH RECURSIVE MILLISECONDS EXCLUDE...: its changes, for that long or with 0 until killed. */
void watch(char **arguments);

void hold_lock(char **arguments);     /* PATH: say so on stdout, and hold it until killed */
void end_processes(char **arguments); /* kill all of this user's processes */
void make_home(char **arguments);     /* PATH UID GID: says so on stdout if it is new */
/* PATH UID WRITERS READERS: give a directory, and what is in it, to two groups. */
void share_directory(char **arguments);
/* PATH USER HEIR GID...: leave USER no way to change what is in a directory. The uid HEIR gets its
 * files there, and its processes that have a GID to which it no longer belongs are killed. */
void withdraw(char **arguments);

_Noreturn void fail_at(const char *path);
bool is_set(const char *flag);
bool is_dot_or_dot_dot(const char *name);
/* Opens a directory, following no symlink. A missing one is made if `make`, or else gives -1. */
int open_directory(const char *path, bool make);
bool remove_at(int parent, const char *name, bool recursive);
void make_parents(char *path);
void sync_parent(char *path);
