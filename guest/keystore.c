#include "keystore.h"

#include <endian.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "pem.h"
#include "sha1.h"

#define MAX_FILE_BYTES (1 << 20)
#define MAX_CAS 64
#define DRAFT ".pinfold-draft"
/* This passes a string literal, which may hold NULs, with its length. */
#define BYTES(literal) literal, sizeof literal - 1

/* An entry that holds one of these is removed, so they must be nothing that a user would choose. */
#define ALIAS "added-by-pinfold-"
#define ALIAS_UTF16 "\0a\0d\0d\0e\0d\0-\0b\0y\0-\0p\0i\0n\0f\0o\0l\0d\0-"
#define DEBIANS_ALIAS "debian:pinfold-host-"

struct ca {
    struct buffer der;
    char alias[sizeof ALIAS + 8];
    bool present;
};

struct update {
    struct ca cas[MAX_CAS];
    size_t count;
    bool changed;
};

static void read_cas(const char *pem, struct update *update) {
    while (update->count < MAX_CAS && (pem = strstr(pem, PEM_BEGIN))) {
        struct ca *ca = &update->cas[update->count++];
        base64_decode(pem += strlen(PEM_BEGIN), &ca->der);
        uint8_t id[SHA1_BYTES];
        sha1(ca->der.data, ca->der.length, id);
        snprintf(ca->alias, sizeof ca->alias, ALIAS "%02x%02x%02x%02x", id[0], id[1], id[2], id[3]);
    }
}

/* Decides on one entry of the old store, in either form. The system's tools may have added one of
 * our CAs under an alias of their own, so the certificate counts too. */
static bool keeps(struct update *update, const char *entry, size_t size) {
    for (struct ca *ca = update->cas; ca < update->cas + update->count; ca++)
        if (memmem(entry, size, ca->der.data, ca->der.length)) return ca->present = true;
    bool ours = memmem(entry, size, BYTES(SANDBOX_CA_NAME)) || memmem(entry, size, BYTES(ALIAS)) ||
                memmem(entry, size, BYTES(ALIAS_UTF16)) ||
                memmem(entry, size, BYTES(DEBIANS_ALIAS));
    update->changed |= ours;
    return !ours;
}

static bool skip(struct cursor *cursor, size_t size) {
    if (size > cursor->left) return false;
    cursor->at += size;
    cursor->left -= size;
    return true;
}

static bool skip_literal(struct cursor *cursor, const char *literal, size_t size) {
    return size <= cursor->left && !memcmp(cursor->at, literal, size) && skip(cursor, size);
}

/* Both forms have their numbers in big-endian order. */
static bool take_number(struct cursor *cursor, size_t width, size_t *number) {
    uint32_t raw = 0;
    if (width > sizeof raw || !take(cursor, (char *)&raw + sizeof raw - width, width)) return false;
    *number = be32toh(raw);
    return true;
}

static void append_number(struct buffer *buffer, size_t width, size_t number) {
    uint64_t raw = htobe64(number);
    buffer_append(buffer, (char *)&raw + sizeof raw - width, width);
}

#define JKS_HEADER "\xfe\xed\xfe\xed\0\0\0\2"
/* The digest starts with the password in UTF-16, and a fixed phrase. */
#define JKS_DIGEST_PREFIX "\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite"
#define JKS_TRUSTED_CERTIFICATE 2
#define JKS_DATE_BYTES 8

static void jks_digest(const char *data, size_t size, uint8_t digest[SHA1_BYTES]) {
    struct buffer input = {0};
    buffer_append(&input, BYTES(JKS_DIGEST_PREFIX));
    buffer_append(&input, data, size);
    sha1(input.data, input.length, digest);
    buffer_free(&input);
}

static bool jks_skip_field(struct cursor *cursor, size_t width) {
    size_t size;
    return take_number(cursor, width, &size) && skip(cursor, size);
}

static void jks_append_field(struct buffer *buffer, size_t width, const char *data, size_t size) {
    append_number(buffer, width, size);
    buffer_append(buffer, data, size);
}

/* An entry is a tag, an alias and a date, then one certificate or else a key and its chain. */
static bool jks_skip_entry(struct cursor *cursor) {
    size_t tag, chain = 1;
    if (!take_number(cursor, 4, &tag) || !jks_skip_field(cursor, 2)) return false;
    if (!skip(cursor, JKS_DATE_BYTES)) return false;
    if (tag != JKS_TRUSTED_CERTIFICATE)
        if (!jks_skip_field(cursor, 4) || !take_number(cursor, 4, &chain)) return false;
    for (; chain; chain--)
        if (!jks_skip_field(cursor, 2) || !jks_skip_field(cursor, 4)) return false;
    return true;
}

static bool jks_rewrite(struct cursor old, struct update *update, struct buffer *new) {
    const char *start = old.at;
    size_t listed, count = 0;
    if (!skip_literal(&old, BYTES(JKS_HEADER)) || !take_number(&old, 4, &listed)) return false;
    buffer_append(new, start, (size_t)(old.at - start));
    for (; listed; listed--) {
        const char *entry = old.at;
        if (!jks_skip_entry(&old)) return false;
        if (!keeps(update, entry, (size_t)(old.at - entry))) continue;
        buffer_append(new, entry, (size_t)(old.at - entry));
        count++;
    }
    for (struct ca *ca = update->cas; ca < update->cas + update->count; ca++) {
        if (ca->present) continue;
        append_number(new, 4, JKS_TRUSTED_CERTIFICATE);
        jks_append_field(new, 2, ca->alias, strlen(ca->alias));
        append_number(new, JKS_DATE_BYTES, 0);
        jks_append_field(new, 2, BYTES("X.509"));
        jks_append_field(new, 4, ca->der.data, ca->der.length);
        update->changed = true;
        count++;
    }
    if (!update->changed) return false;
    uint8_t digest[SHA1_BYTES];
    jks_digest(start, (size_t)(old.at - start), digest);
    if (old.left != sizeof digest || memcmp(old.at, digest, sizeof digest)) return false;
    uint32_t raw_count = htobe32((uint32_t)count);
    memcpy(new->data + sizeof JKS_HEADER - 1, &raw_count, sizeof raw_count);
    jks_digest(new->data, new->length, digest);
    buffer_append(new, digest, sizeof digest);
    return true;
}

enum { OCTETS = 0x04, BMP_STRING = 0x1E, SEQUENCE = 0x30, SET = 0x31, CONTENT = 0xA0 };
#define LONG_LENGTH 0x80u
#define OID_DATA "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01"
#define OID_CERT_BAG "\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03"
#define OID_X509 "\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01"
#define OID_FRIENDLY_NAME "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x09\x14"
/* Java trusts only certificates with this attribute: Oracle's trustedKeyUsage, for any use. */
#define TRUSTED_BY_JAVA                                                                            \
    "\x30\x16\x06\x0c\x60\x86\x48\x01\x86\xf9\x66\xad\xca\x7b\x01\x01\x31\x06\x06\x04\x55\x1d\x25" \
    "\x00"

/* A layer is a DER element that holds `prefix`, and then the next layer. */
struct layer {
    uint8_t tag;
    const char *prefix;
    size_t prefix_size;
};

/* These are from RFC 7292, outermost first. A store with a MAC or encryption does not fit them. */
static const struct layer around_bags[] = {
    {SEQUENCE, BYTES("\x02\x01\x03")},
    {SEQUENCE, BYTES(OID_DATA)},
    {CONTENT, BYTES("")},
    {OCTETS, BYTES("")},
    {SEQUENCE, BYTES("")},
    {SEQUENCE, BYTES(OID_DATA)},
    {CONTENT, BYTES("")},
    {OCTETS, BYTES("")},
    {SEQUENCE, BYTES("")},
};
static const struct layer around_certificate[] = {
    {CONTENT, BYTES("")},
    {SEQUENCE, BYTES(OID_X509)},
    {CONTENT, BYTES("")},
    {OCTETS, BYTES("")},
};
static const struct layer around_alias[] = {
    {SET, BYTES(TRUSTED_BY_JAVA)},
    {SEQUENCE, BYTES(OID_FRIENDLY_NAME)},
    {SET, BYTES("")},
    {BMP_STRING, BYTES("")},
};
static const struct layer around_bag[] = {{SEQUENCE, BYTES(OID_CERT_BAG)}};

static bool der_take_header(struct cursor *cursor, size_t tag, size_t *size) {
    size_t found;
    if (!take_number(cursor, 1, &found) || found != tag || !take_number(cursor, 1, size))
        return false;
    return *size < LONG_LENGTH || take_number(cursor, *size - LONG_LENGTH, size);
}

/* Appends `content` within its layers, and frees it. */
static void der_append(struct buffer *buffer, const struct layer *layers, size_t count,
                       struct buffer *content) {
    while (count--) {
        struct buffer outer = {0};
        size_t size = layers[count].prefix_size + content->length;
        size_t width = size >> 16 ? 3 : size >> 8 ? 2 : 1;
        append_number(&outer, 1, layers[count].tag);
        if (size >= LONG_LENGTH) append_number(&outer, 1, LONG_LENGTH + width);
        append_number(&outer, width, size);
        buffer_append(&outer, layers[count].prefix, layers[count].prefix_size);
        buffer_append(&outer, content->data, content->length);
        buffer_free(content);
        *content = outer;
    }
    buffer_append(buffer, content->data, content->length);
    buffer_free(content);
}

static bool pkcs12_rewrite(struct cursor old, struct update *update, struct buffer *new) {
    size_t size;
    for (const struct layer *layer = around_bags; layer < around_bags + COUNT(around_bags);
         layer++) {
        if (!der_take_header(&old, layer->tag, &size) || size != old.left) return false;
        if (!skip_literal(&old, layer->prefix, layer->prefix_size)) return false;
    }
    struct buffer bags = {0};
    while (old.left) {
        const char *bag = old.at;
        if (!der_take_header(&old, SEQUENCE, &size) || !skip(&old, size)) {
            buffer_free(&bags);
            return false;
        }
        size = (size_t)(old.at - bag);
        if (keeps(update, bag, size)) buffer_append(&bags, bag, size);
    }
    for (struct ca *ca = update->cas; ca < update->cas + update->count; ca++) {
        if (ca->present) continue;
        struct buffer bag = {0}, alias = {0};
        for (const char *letter = ca->alias; *letter; letter++)
            append_number(&alias, 2, (size_t)*letter);
        der_append(&bag, around_certificate, COUNT(around_certificate), &ca->der);
        der_append(&bag, around_alias, COUNT(around_alias), &alias);
        der_append(&bags, around_bag, COUNT(around_bag), &bag);
        update->changed = true;
    }
    der_append(new, around_bags, COUNT(around_bags), &bags);
    return update->changed;
}

/* The store is replaced, since conda links one file into many environments. It keeps its times, by
 * which Bazel checks its own JDK. */
static void replace(int directory, const char *name, const struct stat *old,
                    const struct buffer *new) {
    const struct timespec times[] = {old->st_atim, old->st_mtim};
    unlinkat(directory, DRAFT, 0);
    int fd = openat(directory, DRAFT, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (!write_all(fd, new->data, new->length) || fchown(fd, old->st_uid, old->st_gid) ||
        fchmod(fd, old->st_mode & 0777) || futimens(fd, times) ||
        renameat(directory, DRAFT, directory, name))
        unlinkat(directory, DRAFT, 0);
    close_fd(&fd);
}

/* Any user may own the directory, so nothing in it is followed. */
static void update_in(int directory, const char *name, const char *cas) {
    struct stat info;
    int fd = openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    if (!fstat(fd, &info) && S_ISREG(info.st_mode) && info.st_size <= MAX_FILE_BYTES) {
        struct cursor old = {allocate((size_t)info.st_size + 1), (size_t)info.st_size};
        struct update update = {0};
        struct buffer new = {0};
        read_cas(cas, &update);
        if (read(fd, old.at, old.left) == info.st_size &&
            (*old.at == SEQUENCE ? pkcs12_rewrite : jks_rewrite)(old, &update, &new))
            replace(directory, name, &info, &new);
        for (size_t i = 0; i < update.count; i++) buffer_free(&update.cas[i].der);
        buffer_free(&new);
        free(old.at);
    }
    close_fd(&fd);
}

void keystore_update(const char *store, const char *cas) {
    char path[PATH_MAX];
    if (!realpath(store, path)) return;
    char *name = strrchr(path, '/');
    *name++ = 0;
    int directory = open(path, O_PATH | O_DIRECTORY);
    update_in(directory, name, cas);
    close_fd(&directory);
}
