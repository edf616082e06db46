"""The toolchain is a tree with Debian's QEMU, virtiofsd and kernel, which all homes share.

The tree is the root of the container that QEMU runs in. So the host's own packages stay as they
are, and every host runs the same versions.
"""

import asyncio
import contextlib
import hashlib
import os
import secrets
import struct
from dataclasses import dataclass
from pathlib import Path

import zstandard

from pinfold.host.images.builtin.bootstrap_root import SUITE
from pinfold.host.images.builtin.debian import bootstrap
from pinfold.host.images.image_directory import sync_tree
from pinfold.host.images.launcher import SCRATCH
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.threads import in_thread
from pinfold.host.trees.remove import remove_tree
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.images import Progress

QEMU_ID = 65533
"""The uid and gid, inside the container, that QEMU runs as."""
MAX_DRIVES = 8

# fuse and ext4 are built in. loop and tun are here so that their devices exist from the start.
_EARLY_MODULES = "virtio_mmio virtio_blk virtio_net erofs overlay loop tun"
_CUSTOMIZE = rf"""
set -eu
mkdir -p /vm/early /boot-files /template /image /disk /source /tmp/system/sbin /tmp/system/lib
mkdir -p $(seq -f /drives/%g 0 {MAX_DRIVES - 1})
echo 'qemu:x:{QEMU_ID}:' >> /etc/group
cd /tmp
# Only unpacked: installing it would bring a boot loader's tools.
apt-get download $(apt-cache depends linux-image-cloud-amd64 | sed -n 's/ *Depends: //p')
dpkg --extract linux-image-*.deb kernel
release=$(ls kernel/usr/lib/modules)
mv kernel/boot/vmlinuz-* /vm/vmlinuz
mv kernel/usr/lib/modules system/lib
find system -name '*.ko.xz' -print0 | xargs -0 -n 64 -P 4 unxz
depmod --basedir system "$release"
modprobe --dirname system --set-version "$release" --show-depends --all {_EARLY_MODULES} |
    sed -n 's/^insmod \([^ ]*\).*/\1/p' | busybox awk '!seen[$0]++' | nl -n rz |
    while read -r number path; do cp "$path" "/vm/early/$number-${{path##*/}}"; done
cp /usr/bin/busybox system/sbin/modprobe
mkfs.erofs --quiet /vm/system.erofs system
{{
    echo "kernel $release"
    dpkg-query --show --showformat='qemu ${{Version}}\n' qemu-system-x86
    dpkg-query --show --showformat='virtiofsd ${{Version}}\n' virtiofsd
}} > /vm/versions
rm -rf /tmp/* /usr/share/doc /usr/share/man /usr/share/locale
"""
_OPTIONS = (
    "--variant=apt",
    "--format=directory",
    "--include=busybox-static,e2fsprogs,erofs-utils,kmod,qemu-system-x86,virtiofsd,xz-utils",
    "--dpkgopt=force-unsafe-io",
    '--customize-hook=chroot "$1" sh -c "$CUSTOMIZE"',
)
_RECIPE = hashlib.sha256(repr((SUITE, _OPTIONS, _CUSTOMIZE)).encode()).hexdigest()[:16]
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True, slots=True)
class Toolchain:
    """Locates one build of the toolchain: the tree with QEMU, virtiofsd and the kernel."""

    root: Path
    """The directory, whose name is new with each build."""

    @property
    def versions(self) -> dict[str, str]:
        lines = (self.root / "vm/versions").read_text().splitlines()
        return dict(line.split() for line in lines)

    def early_modules(self) -> list[Path]:
        """List the modules for the initramfs, in the order to load them."""
        return sorted((self.root / "vm/early").iterdir())


def find_toolchain(directory: Path) -> Toolchain | None:
    return next(map(Toolchain, directory.glob(f"root-{_RECIPE}-*")), None)


async def build_toolchain(directory: Path, work: Path, progress: Progress) -> Toolchain:
    """Build a toolchain, which replaces the present one only if the build succeeds."""
    async with scratch_directory(work) as scratch:
        steps = {
            "I: downloading packages": "Downloading Debian's base system, for QEMU to run in",
            "I: installing remaining": "Installing QEMU and virtiofsd",
            "I: running --customize-hook": "Installing Debian's kernel",
        }
        options = [*_OPTIONS, SUITE, f"{SCRATCH}/root"]
        await bootstrap(options, scratch, steps, progress, env={"CUSTOMIZE": _CUSTOMIZE})
        await in_thread(_unpack_kernel, scratch / "root/vm")
        await sync_tree(scratch)
        for stale in list(directory.glob("root-*")):
            stale.replace(directory / f"retired-{stale.name}")
        name = f"root-{_RECIPE}-{secrets.token_hex(4)}"
        return Toolchain((scratch / "root").replace(directory / name))


async def remove_retired(directory: Path) -> None:
    """Delete replaced toolchains, except any in use, whose microVMs would lose their sockets."""
    for root in list(directory.glob("retired-*")):
        if not await asyncio.to_thread(_is_a_root, root):
            await remove_tree(root)


def _is_a_root(directory: Path) -> bool:
    status = directory.stat()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, (process / "root").stat()):
                return True
    return False


def _unpack_kernel(directory: Path) -> None:
    """Unpack the kernel so that QEMU starts it directly, which saves seconds under emulation."""
    packed = (directory / "vmlinuz").read_bytes()
    # The x86 boot protocol: the size of the set-up code, and where the payload lies after that.
    offset, length = struct.unpack_from("<II", packed, 0x248)
    start = (packed[0x1F1] + 1) * 512 + offset
    if not packed.startswith(_ZSTD_MAGIC, start):
        raise UnavailableError("Debian's kernel is packed in a new way. Upgrade Pinfold.")
    unpacker = zstandard.ZstdDecompressor().decompressobj()
    (directory / "vmlinux").write_bytes(unpacker.decompress(packed[start : start + length]))
    (directory / "vmlinuz").unlink()
