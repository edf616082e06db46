/* Reads certificates in PEM, and keeps the session's CAs in a bundle of them. */
#pragma once
#include "util.h"

#define PEM_BEGIN "-----BEGIN CERTIFICATE-----"
#define PEM_END "-----END CERTIFICATE-----"
/* The name of every sandbox's CA starts with this. */
#define SANDBOX_CA_NAME "Pinfold sandbox "

/* Appends what `text` encodes up to its first dash. */
void base64_decode(const char *text, struct buffer *into);
/* Adds `cas` to the bundle at `path`, in place of those of an earlier session or another sandbox.
 * With no `cas` it only removes those. */
void bundle_update(const char *path, const char *cas);
