"""All that differs between the sync and the async client: how to wait and how to speak HTTP."""
