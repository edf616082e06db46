"""These routes create, change, stop and delete sandboxes."""
