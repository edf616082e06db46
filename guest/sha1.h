/* Computes SHA-1, which a Java keystore ends with. The guest links no library that has it. */
#pragma once
#include "util.h"

#define SHA1_BYTES 20

void sha1(const void *data, size_t size, uint8_t digest[SHA1_BYTES]);
