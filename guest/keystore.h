/* Keeps the session's CAs in a Java trust store, beside whatever else its owner has put there.
 *
 * Java reads no PEM, and no variable that it does not announce on stderr. keytool would take half a
 * second for each certificate. Only children of the guest call this.
 */
#pragma once

/* Adds the PEM certificates `cas` to the store at `path`, and removes those of earlier sessions.
 * It must be in one of the two forms that JDKs ship: JKS with the default password, or PKCS #12
 * with none. Any other file is left alone. */
void keystore_update(const char *path, const char *cas);
