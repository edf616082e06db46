"""A kernel of its own for each session: QEMU's microvm machine, run inside a container."""
