"""The microVM engine gives each session its own kernel, in a QEMU that runs in a container."""
