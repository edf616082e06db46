#include "pem.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "etc.h"

#define CAS_BEGIN "# Added by Pinfold for this sandbox\n"
#define CAS_END "# End of what Pinfold added\n"
#define MAX_BUNDLE_BYTES (16 << 20)
/* A sandbox's CA is smaller than nearly all others, which are therefore not decoded. */
#define MAX_SANDBOX_CA_BYTES 850

void base64_decode(const char *text, struct buffer *into) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    /* Each digit's value plus one, and 0 for any other byte. Every create decodes dozens of CAs. */
    unsigned char values[256] = {0};
    for (unsigned char i = 0; digits[i]; i++) values[(unsigned char)digits[i]] = i + 1;
    unsigned held = 0, bits = 0;
    for (; *text && *text != '-'; text++) {
        unsigned value = values[(unsigned char)*text];
        if (!value) continue;
        held = held << 6 | (value - 1);
        if ((bits += 6) < 8) continue;
        *buffer_reserve(into, 1) = (char)(held >> (bits -= 8));
        into->length++;
    }
}

/* Returns the first `mark` in a span, or NULL. Its first byte is rare, so this outruns memmem. */
static const char *find(const char *at, const char *end, const char *mark) {
    for (size_t size = strlen(mark); (at = memchr(at, *mark, (size_t)(end - at))); at++)
        if (size <= (size_t)(end - at) && !memcmp(at, mark, size)) return at;
    return NULL;
}

static bool is_sandbox_ca(const char *pem, const char *end) {
    if (end - pem > MAX_SANDBOX_CA_BYTES) return false;
    struct buffer der = {0};
    base64_decode(pem + strlen(PEM_BEGIN), &der);
    bool found =
        der.length && memmem(der.data, der.length, SANDBOX_CA_NAME, strlen(SANDBOX_CA_NAME));
    buffer_free(&der);
    return found;
}

/* Writes text without sandboxes' CAs, which lose our marks when a tool rebuilds the bundle. */
static bool write_others(int fd, const char *text, const char *end) {
    const char *first, *last = text;
    while ((first = find(last, end, PEM_BEGIN)) && (last = find(first, end, PEM_END))) {
        last += strlen(PEM_END);
        if (!is_sandbox_ca(first, last)) continue;
        if (!write_all(fd, text, (size_t)(first - text))) return false;
        text = last + (last < end && *last == '\n');
    }
    return write_all(fd, text, (size_t)(end - text));
}

static void rewrite(const char *path, const char *old, size_t size, const struct buffer *ours) {
    const char *last = old + size, *begin = find(old, last, CAS_BEGIN);
    const char *end = begin ? find(begin, last, CAS_END) : NULL;
    /* The empty line before our mark is ours too. */
    if (end && begin > old && begin[-1] == '\n') begin--;
    int fd = etc_open_draft(path);
    bool whole = write_others(fd, old, end ? begin : last) &&
                 (!end || write_others(fd, end + strlen(CAS_END), last)) &&
                 write_all(fd, ours->data, ours->length);
    etc_close_draft(path, fd, whole);
}

/* The bundle is mapped, since every create comes here and copying it would double the cost. */
void bundle_update(const char *bundle, const char *cas) {
    char path[PATH_MAX];
    struct stat info;
    if (!realpath(bundle, path) || stat(path, &info)) return;
    if (!S_ISREG(info.st_mode) || info.st_size > MAX_BUNDLE_BYTES) return;
    size_t size = (size_t)info.st_size;
    int fd = open(path, O_RDONLY | O_NONBLOCK);
    char *old = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0) : "";
    close_fd(&fd);
    if (old == MAP_FAILED) return;
    /* A bundle that is up to date is not read from the disk, but for its end. */
    if (size) madvise(old, size, MADV_RANDOM);
    struct buffer ours = {0};
    if (*cas) {
        append_text(&ours, "\n" CAS_BEGIN);
        append_text(&ours, cas);
        append_text(&ours, CAS_END);
    }
    size_t tail = MIN(size, ours.length);
    if (!*cas || tail < ours.length || memcmp(old + size - tail, ours.data, tail)) {
        if (size) madvise(old, size, MADV_SEQUENTIAL);
        rewrite(path, old, size, &ours);
    }
    buffer_free(&ours);
    if (size) munmap(old, size);
}
