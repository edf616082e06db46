"""The initramfs holds the guest, and the modules that a microVM needs to find its disks."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

GUEST_PATH = "/pinfold-guest"
_PAGE_BYTES = 4096


def build_initramfs(guest: Path, modules: Sequence[Path]) -> bytes:
    entries = [
        cpio_entry("dev", stat.S_IFDIR | 0o755),
        # The kernel opens this for the first process, which can then say why it failed.
        cpio_entry("dev/console", stat.S_IFCHR | 0o600, device=os.makedev(5, 1)),
        cpio_entry(GUEST_PATH.lstrip("/"), stat.S_IFREG | 0o711, guest.read_bytes()),
        cpio_entry("modules", stat.S_IFDIR | 0o755),
        *(cpio_entry(f"modules/{m.name}", stat.S_IFREG | 0o600, m.read_bytes()) for m in modules),
    ]
    return cpio_archive(entries)


def cpio_archive(entries: Sequence[bytes]) -> bytes:
    """Join entries and pad them to whole pages, so that QEMU leaves the top page of memory free.

    That page has the ACPI tables, by which the kernel finds its devices. Any other size leaves the
    tables less room, and QEMU does not check.
    """
    return _padded(b"".join([*entries, cpio_entry("TRAILER!!!", 0)]), _PAGE_BYTES)


def cpio_entry(name: str, mode: int, content: bytes = b"", *, device: int = 0) -> bytes:
    """Encode one file in cpio's "newc" form."""
    numbers = 0, mode, 0, 0, 1, 0, len(content), 0, 0, os.major(device), os.minor(device)
    header = "070701" + "".join(f"{each:08x}" for each in (*numbers, len(name) + 1, 0))
    return _padded(f"{header}{name}\0".encode()) + _padded(content)


def _padded(data: bytes, unit: int = 4) -> bytes:
    return data + bytes(-len(data) % unit)
