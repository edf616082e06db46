/* Has users' NSS databases, which Chromium reads, load one more module.
 *
 * NSS has no system-wide list of CAs or modules, unless the distribution has given it p11-kit.
 * Only children of the guest call this.
 */
#pragma once

/* Adds the entry `module` for root, `user`, all with a home in /home, and users yet to be made.
 * A home that is the working `directory` gets it only if it has a database already. */
void nss_add_module(const char *user, const char *directory, const char *module);
