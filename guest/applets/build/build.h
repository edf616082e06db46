/* The applets that carry out a Dockerfile's steps. They run as root in a session that exists for
 * one step, and need nothing of its image. src/pinfold/host/guest/building.py is their other end.
 */
#pragma once
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Each takes the arguments after its verb. An ORIGIN is a directory that stands in for the root:
 * no symlink or `..` leads out of it. */

/* ORIGIN PATH DEPTH: strings for PATH and what lies at most DEPTH below it. Each is `d`, `f` or `o`
 * for its type, and a path. The first path is PATH without symlinks, and the rest are relative. */
void survey(char **arguments);
/* ORIGIN: parcels for the orders on stdin. An order is three strings: letters, a path and a name.
 * The letters are `f` to follow a last symlink, `r` to recurse, `l` for PARCEL_LOOSE and `p` for
 * PARCEL_PARENT. */
void gather(char **arguments);
/* DESTINATION OWNER MODE HOW: write the parcels on stdin. OWNER and MODE may be empty. HOW is `l`
 * for `COPY --link`, `s` for files that are meant to be in no layer, or empty. */
void place(char **arguments);
/* DESTINATION OWNER MODE HOW ORIGIN: `gather` and `place` in one process. */
void copy(char **arguments);

/* USER DIRECTORY HOSTNAME STDIN CAS COMMAND...: run a command, and then kill all that it left. Its
 * variables are those of the applet whose names start with `x`, less that letter. Meanwhile each
 * JVM that starts is lent the CAs of the file CAS, unless that is empty. */
void run_step(char **arguments);
/* FILE PATH...: put the CAs of FILE in each bundle or Java store. No FILE takes them out again. */
void lend_trust(char **arguments);

/* PATH IS_DIRECTORY: strings for PATH without symlinks, and how many of its names were made. */
void make_mount_point(char **arguments);
/* (PATH COUNT)...: remove what was made of each path, as far as it is still empty. */
void remove_mount_points(char **arguments);
/* These work only in a microVM. The host mounts for a container. */
void mount_bind(char **arguments);  /* SOURCE TARGET READ_ONLY */
void mount_tmpfs(char **arguments); /* TARGET OPTIONS */
void unmount(char **arguments);     /* PATH... */

/* A parcel is this, then its name, its link's target, its attributes and its content. An attribute
 * is a string, a 32-bit length and a value. */
struct parcel {
    uint32_t mode; /* as in struct stat; 0 ends the parcels. A file with a target is a hard link */
    uint32_t uid, gid, flags, name_length, target_length;
    uint64_t attributes_length, size;
    int64_t seconds, nanoseconds;
};

enum parcel_flag {
    PARCEL_LOOSE = 1,    /* becomes the destination, or goes into it if that is a directory */
    PARCEL_PARENT = 2,   /* a directory that exists stays as it is */
    PARCEL_UNPACKED = 4, /* replaces whatever is in its way, and keeps its mode under --chmod */
};

#define MAX_ATTRIBUTES_BYTES (1u << 20)

struct delivery {
    struct parcel parcel;
    char *name; /* below the destination. An empty one only makes that a directory */
    char *target, *attributes;
    int content; /* a file to read, or -1 for stdin */
};

/* origin.c: carries out the orders on stdin. */
void gather_from(const char *origin, void (*deliver)(const struct delivery *));

/* paths.c */
struct owner {
    uid_t uid;
    gid_t gid;
};
/* Follows the symlinks in an absolute path, of which any part may be missing. */
void resolve(const char *path, char resolved[PATH_MAX]);
/* Makes what is missing of a path without symlinks, and returns how many directories that was. */
unsigned make_directories(char *path, struct owner owner);
/* Writes `directory/name`, or whichever of them is not empty. */
void join(char path[PATH_MAX], const char *directory, const char *name);

/* trust.c: waits for a child, and lends the CAs of a file to the JVMs that start until then. */
pid_t wait_lending_to_jvms(pid_t child, int *status, const char *cas_path);
void take_back_from_jvms(void);

/* modes.c: applies an octal or symbolic mode, which the host has checked. */
mode_t change_mode(mode_t mode, const char *change);
