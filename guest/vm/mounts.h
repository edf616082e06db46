/* Mounts that are copied in one root and placed in another. */
#pragma once
#include <stdbool.h>

/* Returns a detached copy of what is mounted at and below `path`, or -1. */
int copy_mount(const char *path);
bool make_read_only(int tree);
bool place_mount(int tree, const char *path, bool follow_symlinks);
