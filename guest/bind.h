/* Binding is the one step that turns an unbound session into a particular sandbox's. */
#pragma once
#include "util.h"

/* Returns 0 or an errno. Afterwards the guest has no more rights than sandbox root. */
int bind_session(struct cursor payload);
bool session_is_bound(void);
uint64_t session_cookie(void);
