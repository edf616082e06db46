"""Makes images and sandboxes from a devcontainer.json, as containers.dev specifies it."""
