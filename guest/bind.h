/* Binding is the one step that turns an unbound session into a particular sandbox's. */
#pragma once
#include "util.h"

/* Takes the hostname, and answers with BOUND. Until then the guest runs only its applets. */
void bind_session(struct cursor payload);
bool session_is_bound(void);
