/* Answers sysinfo(2), from which C libraries take the size of memory. */
#pragma once
#include "../referral.h"

/* Answers with the figures of the last refresh. */
void sysinfo_answer(int calls, struct referral call);
