"""A backend is all that differs between the sync and the async client: waiting, and HTTP."""
