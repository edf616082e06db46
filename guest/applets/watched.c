#include "watched.h"

#include <search.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>

#include "../util.h"

static void *by_number, *by_name;
static bool has_strays;

static int compare_numbers(const void *one, const void *other) {
    return ((const struct watched *)one)->number - ((const struct watched *)other)->number;
}

static int compare_names(const void *one, const void *other) {
    const struct watched *a = one, *b = other;
    if (a->parent == b->parent) return strcmp(a->name, b->name);
    return (uintptr_t)a->parent < (uintptr_t)b->parent ? -1 : 1;
}

struct watched *watched_by_number(int number) {
    struct watched key = {.number = number}, **found = tfind(&key, &by_number, compare_numbers);
    return found ? *found : NULL;
}

struct watched *watched_by_name(struct watched *parent, const char *name) {
    struct watched key = {.parent = parent, .name = (char *)name};
    struct watched **found = tfind(&key, &by_name, compare_names);
    return found ? *found : NULL;
}

static void attach(struct watched *directory, struct watched *parent, const char *name) {
    directory->parent = parent;
    directory->name = strcpy(allocate(strlen(name) + 1), name);
    if (!tsearch(directory, &by_name, compare_names)) die("watching");
    if (!parent) return;
    if ((directory->next = parent->first_child)) directory->next->link_to_it = &directory->next;
    directory->link_to_it = &parent->first_child;
    parent->first_child = directory;
}

static void detach(struct watched *directory) {
    tdelete(directory, &by_name, compare_names);
    free(directory->name);
    if ((*directory->link_to_it = directory->next))
        directory->next->link_to_it = directory->link_to_it;
}

static void make_room(int inotify, struct watched *parent, const char *name) {
    struct watched *replaced = watched_by_name(parent, name);
    if (replaced) watched_remove(inotify, replaced);
}

struct watched *watched_add(int inotify, int number, struct watched *parent, const char *name) {
    make_room(inotify, parent, name);
    struct watched *directory = allocate(sizeof *directory);
    directory->number = number;
    if (!tsearch(directory, &by_number, compare_numbers)) die("watching");
    attach(directory, parent, name);
    return directory;
}

void watched_move(int inotify, struct watched *directory, struct watched *parent,
                  const char *name) {
    /* Events that are read late can describe a move that the tree, being newer, cannot make. */
    for (struct watched *above = parent; above; above = above->parent)
        if (above == directory) return;
    detach(directory);
    make_room(inotify, parent, name);
    attach(directory, parent, name);
}

void watched_remove(int inotify, struct watched *directory) {
    while (directory->first_child) watched_remove(inotify, directory->first_child);
    has_strays |= directory->was_seen_elsewhere;
    inotify_rm_watch(inotify, directory->number);
    tdelete(directory, &by_number, compare_numbers);
    detach(directory);
    free(directory);
}

bool watched_take_strays(void) {
    bool had_strays = has_strays;
    has_strays = false;
    return had_strays;
}

bool watched_path(const struct watched *directory, const char *name, char *path, size_t size) {
    size_t end = strlen(name);
    for (const struct watched *each = directory; each; each = each->parent)
        end += strlen(each->name) + 1;
    if (end >= size) return false;
    strcpy(path + (end -= strlen(name)), name);
    for (const struct watched *each = directory; each; each = each->parent) {
        path[--end] = '/';
        end -= strlen(each->name);
        memcpy(path + end, each->name, strlen(each->name));
    }
    return true;
}
