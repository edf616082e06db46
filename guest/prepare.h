/* Fits a session's files to it, as root, before any command.
 *
 * It never fails: a sandbox that has broken /etc, or filled its disk, must still boot so that its
 * owner can mend it.
 */
#pragma once
#include "util.h"

/* Takes USER DIRECTORY CAS [VERB PATH TEXT]..., where CAS is PEM and the verbs are:
 *
 *   file      writes TEXT, or removes PATH if that is empty
 *   default   writes TEXT unless PATH exists
 *   sudoers   writes TEXT with the mode that sudo wants
 *   program   writes TEXT as an executable
 *   base64    writes what TEXT encodes
 *   link      makes PATH a link to TEXT
 *   surplus   removes the files that PATH names with a number for its star, from TEXT upwards
 *   bundle    adds CAS to PATH if it exists, and then links TEXT to it if that does not
 *   keystore  adds CAS to the Java trust store at PATH
 *   nss       adds the module TEXT to users' NSS databases
 *   jvms      adds CAS to the trust store of each JVM that starts from now on
 *
 * Returns false if the request is malformed, or there is no process to spare. */
bool prepare_files(struct cursor payload);
