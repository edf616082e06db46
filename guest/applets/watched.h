/* The tree of directories that a watch covers, each with its inotify watch. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

struct watched {
    int number; /* inotify's */
    char *name; /* the top's is its whole path */
    struct watched *parent, *first_child, *next, **link_to_it;
    /* It has moved, and if that was into a directory not yet watched, no event will say where. */
    bool was_seen_elsewhere;
};

struct watched *watched_by_number(int number);
struct watched *watched_by_name(struct watched *parent, const char *name);
/* These two first remove whatever else has that name. */
struct watched *watched_add(int inotify, int number, struct watched *parent, const char *name);
void watched_move(int inotify, struct watched *directory, struct watched *parent, const char *name);
/* Stops watching a directory and all below it. */
void watched_remove(int inotify, struct watched *directory);
/* Says whether a directory that was seen elsewhere has been removed since the last call. */
bool watched_take_strays(void);
/* Writes the full path of `name` in `directory`, and says whether it fits. */
bool watched_path(const struct watched *directory, const char *name, char *path, size_t size);
