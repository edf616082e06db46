"""An image's programs on the host, so that a peer differs from a sandbox only in its isolation."""

from pathlib import Path


def chrooted(rootfs: Path, *, tmp: Path) -> list[str]:
    """What goes before a command. `tmp`, on the host's own filesystem, is its /tmp.

    Bubblewrap only arranges the mounts: there is no filter, cgroup, overlay or other namespace.
    """
    return [
        "bwrap",
        *("--ro-bind", str(rootfs), "/"),
        *("--bind", str(tmp), "/tmp"),
        *("--proc", "/proc"),
        *("--dev", "/dev"),
        *("--chdir", "/tmp"),
        "--clearenv",
        *("--setenv", "PATH", "/usr/local/bin:/usr/bin"),
    ]
