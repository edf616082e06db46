"""The container engine runs sessions on the host's kernel, with runc, seccomp and cgroups."""
