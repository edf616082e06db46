#include "sha1.h"

#include <endian.h>
#include <string.h>

#define BLOCK 64

static uint32_t rotate(uint32_t word, int bits) {
    return word << bits | word >> (32 - bits);
}

/* This is section 6.1.2 of FIPS 180-4, with its names. */
static void mix(uint32_t state[5], const uint8_t *block) {
    uint32_t w[80], a = state[0], b = state[1], c = state[2], d = state[3], e = state[4];
    memcpy(w, block, BLOCK);
    for (int t = 0; t < 80; t++) {
        w[t] = t < 16 ? be32toh(w[t]) : rotate(w[t - 3] ^ w[t - 8] ^ w[t - 14] ^ w[t - 16], 1);
        uint32_t f = t < 20   ? ((b & c) ^ (~b & d)) + 0x5A827999
                     : t < 40 ? (b ^ c ^ d) + 0x6ED9EBA1
                     : t < 60 ? ((b & c) ^ (b & d) ^ (c & d)) + 0x8F1BBCDC
                              : (b ^ c ^ d) + 0xCA62C1D6;
        uint32_t next = rotate(a, 5) + f + e + w[t];
        e = d, d = c, c = rotate(b, 30), b = a, a = next;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d, state[4] += e;
}

void sha1(const void *data, size_t size, uint8_t digest[SHA1_BYTES]) {
    uint32_t state[5] = {0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0};
    size_t rest = size % BLOCK, whole = size - rest;
    for (size_t at = 0; at < whole; at += BLOCK) mix(state, (const uint8_t *)data + at);

    uint8_t tail[2 * BLOCK] = {0};
    uint64_t bits = htobe64(8 * (uint64_t)size);
    size_t end = rest + 1 + sizeof bits <= BLOCK ? BLOCK : 2 * BLOCK;
    memcpy(tail, (const uint8_t *)data + whole, rest);
    tail[rest] = 0x80;
    memcpy(tail + end - sizeof bits, &bits, sizeof bits);
    for (size_t at = 0; at < end; at += BLOCK) mix(state, tail + at);

    for (size_t i = 0; i < COUNT(state); i++) state[i] = htobe32(state[i]);
    memcpy(digest, state, SHA1_BYTES);
}
