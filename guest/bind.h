/* Binding is the one step that turns an unbound session into a particular sandbox's. */
#pragma once
#include "util.h"

/* Takes the hostname. Until it has succeeded, the guest runs only its applets. */
bool bind_session(struct cursor payload);
bool session_is_bound(void);
/* Writes the hostname in /etc. */
void bind_rename(const char *hostname);
