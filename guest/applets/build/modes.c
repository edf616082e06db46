/* The modes of `--chmod`, which are those of chmod(1) without a umask. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "build.h"

static mode_t class_bits(char letter) {
    return letter == 'u' ? 04700 : letter == 'g' ? 02070 : letter == 'o' ? 01007 : 07777;
}

/* Returns what a letter after an operator stands for, in all three classes. */
static mode_t permission_bits(char letter, mode_t mode) {
    switch (letter) {
    case 'r':
        return 0444;
    case 'w':
        return 0222;
    case 'x':
        return 0111;
    case 'X':
        return S_ISDIR(mode) || mode & 0111 ? 0111 : 0;
    case 's':
        return 06000;
    case 't':
        return 01000;
    case 'u':
        return (mode >> 6 & 7) * 0111;
    case 'g':
        return (mode >> 3 & 7) * 0111;
    default:
        return (mode & 7) * 0111;
    }
}

mode_t change_mode(mode_t mode, const char *change) {
    if (isdigit(*change)) return (mode & S_IFMT) | ((mode_t)strtoul(change, NULL, 8) & 07777);
    for (const char *at = change; *at; at += *at != 0) {
        mode_t whom = 0;
        while (*at && strchr("ugoa", *at)) whom |= class_bits(*at++);
        if (!whom) whom = class_bits('a');
        while (*at && *at != ',') {
            char operation = *at++;
            mode_t bits = 0;
            while (*at && !strchr(",+-=", *at)) bits |= permission_bits(*at++, mode) & whom;
            if (operation == '=') mode &= ~whom;
            mode = operation == '-' ? mode & ~bits : mode | bits;
        }
    }
    return mode;
}
