/* Fits a session's files to it, as root, before any command.
 *
 * It never fails: a sandbox that has broken /etc, or filled its disk, must still boot so that its
 * owner can mend it.
 */
#pragma once
#include "util.h"

/* Takes USER DIRECTORY BUNDLE CAS [PATH TEXT]... CAS joins the file BUNDLE, and an empty TEXT
 * removes its PATH. Returns false if the request is malformed, or there is no process to spare. */
bool prepare_files(struct cursor payload);
