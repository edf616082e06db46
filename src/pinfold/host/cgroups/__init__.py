"""Control groups, v2 or hybrid v1: where ours go, and the limits of each session."""
