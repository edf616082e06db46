"""The container engine: runc, namespaces, seccomp and cgroups, on the host's own kernel."""
