#include "pem.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "etc.h"

#define CAS_BEGIN "\n# Added by Pinfold for this sandbox\n"
#define CAS_END "# End of what Pinfold added\n"
/* A sandbox's CA has named its issuer by this byte. */
#define ISSUER_END 80

void base64_decode(const char *text, size_t most, struct buffer *into) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    unsigned held = 0, bits = 0;
    for (; most && *text && *text != '-'; text++) {
        const char *digit = strchr(digits, *text);
        if (!digit) continue;
        held = held << 6 | (unsigned)(digit - digits);
        if ((bits += 6) < 8) continue;
        *buffer_reserve(into, 1) = (char)(held >> (bits -= 8));
        into->length++;
        most--;
    }
}

static bool is_sandbox_ca(const char *pem) {
    struct buffer start = {0};
    base64_decode(pem + strlen(PEM_BEGIN), ISSUER_END, &start);
    bool found =
        start.length && memmem(start.data, start.length, SANDBOX_CA_NAME, strlen(SANDBOX_CA_NAME));
    buffer_free(&start);
    return found;
}

/* Appends text without sandboxes' CAs, which lose our marks when a tool rebuilds the bundle. */
static void append_others(struct buffer *buffer, const char *text, const char *end) {
    for (const char *at = text;
         (at = memmem(at, (size_t)(end - at), PEM_BEGIN, strlen(PEM_BEGIN)));) {
        const char *last = memmem(at, (size_t)(end - at), PEM_END, strlen(PEM_END));
        if (!last) break;
        last += strlen(PEM_END);
        if (is_sandbox_ca(at)) {
            buffer_append(buffer, text, (size_t)(at - text));
            text = last + (last < end && *last == '\n');
        }
        at = last;
    }
    buffer_append(buffer, text, (size_t)(end - text));
}

/* Says whether a file ends with `text`, without reading the rest from the disk. */
static bool ends_with(const char *path, const struct buffer *text) {
    struct stat info;
    off_t length = (off_t)text->length;
    if (stat(path, &info) || !S_ISREG(info.st_mode) || info.st_size < length) return false;
    char *end = allocate(text->length);
    int fd = open(path, O_RDONLY);
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    bool same = pread(fd, end, text->length, info.st_size - length) == length &&
                !memcmp(end, text->data, text->length);
    close_fd(&fd);
    free(end);
    return same;
}

void bundle_update(const char *bundle, const char *cas) {
    char path[PATH_MAX];
    if (!realpath(bundle, path)) return;
    struct buffer ours = {0}, new = {0};
    append_text(&ours, CAS_BEGIN);
    append_text(&ours, cas);
    append_text(&ours, CAS_END);
    const char *old = ends_with(path, &ours) ? NULL : etc_load(path);
    if (old) {
        const char *begin = strstr(old, CAS_BEGIN), *end = begin ? strstr(begin, CAS_END) : NULL;
        const char *last = old + strlen(old);
        append_others(&new, old, end ? begin : last);
        if (end) append_others(&new, end + strlen(CAS_END), last);
        buffer_append(&new, ours.data, ours.length);
        etc_store(path, &new);
    }
    buffer_free(&ours);
    buffer_free(&new);
}
