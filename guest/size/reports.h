/* The reports are the files that the sandbox reads in place of the kernel's. */
#pragma once
#include "../util.h"

/* The host's own figures are here, under the names that they have in /proc. */
#define MACHINE "/sys/devices/system/cpu/.machine/"

extern int reports_directory;

void reports_init(int directory);
/* Adds to the text of the next report. */
__attribute__((format(printf, 1, 2))) void report_print(const char *format, ...);
/* Puts that text in the file `name`, and starts another. */
void report_publish(const char *name);

/* Reads the start of a file, or nothing if that fails. The text is valid until the next call. */
const char *read_figures(int directory, const char *path);
/* Returns the number on the line that starts with `key`, or 0. */
uint64_t figure(const char *text, const char *key);
