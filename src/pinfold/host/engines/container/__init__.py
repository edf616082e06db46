"""The container engine runs sessions on the host's kernel, with namespaces, seccomp and cgroups."""
