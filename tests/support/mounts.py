"""Filesystems that a test makes for itself, in a mount namespace of its own."""

import asyncio
import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pinfold.host.linux import loop
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd

_MKFS = {
    "ext4": ["mkfs.ext4", "-q", "-b4096", "-m0", "-Elazy_journal_init=1"],
    "btrfs": ["mkfs.btrfs", "-q", "-msingle"],
}


class Mounts:
    def __init__(self, directory, undo):
        self._directory = directory
        self._undo = undo
        self._count = 0
        self._images = {}

    def mount(self, source, kind="", flags=0, data="", target=None):
        self._count += 1
        target = target or self._directory / f"mount{self._count}"
        target.mkdir(exist_ok=True)
        linux.mount(source, target, kind, flags, data)
        self._undo.callback(_unmount, target)
        return target

    def tmpfs(self, size="512m"):
        return self.mount("tmpfs", "tmpfs", data=f"size={size},mode=755")

    def bind(self, source, target=None):
        return self.mount(source, flags=linux.MS_BIND, target=target)

    def disk(self, kind, size, *options):
        """A filesystem on a loop device, which bounds whatever a test writes."""
        image = self._directory / f"disk{self._count}"
        with image.open("wb") as file:
            file.truncate(size)
        subprocess.run([*_MKFS[kind], *options, image], check=True, capture_output=True)
        return self._mount_image(image, kind)

    def after_power_cut(self, disk):
        """A second disk, with only what has reached the device of the first."""
        image, kind = self._images[disk]
        subprocess.run(["cp", image, copy := image.with_suffix(".cut")], check=True)
        return self._mount_image(copy, kind)

    def overlay(self, lower, volume):
        """As a session's root is mounted."""
        for name in ("upper", "work"):
            (volume / name).mkdir(exist_ok=True)
        layers = f"lowerdir={lower},upperdir={volume}/upper,workdir={volume}/work"
        return self.mount(
            "overlay", "overlay", data=f"{layers},redirect_dir=on,index=off,metacopy=off"
        )

    def _mount_image(self, image, kind):
        self._undo.callback(image.unlink)
        device, fd = loop.open_loop(image)
        with closing_fd(fd):
            disk = self.mount(loop.path_of(device, fd), kind)
        self._images[disk] = image, kind
        return disk


@contextlib.asynccontextmanager
async def private_mounts(directory):
    with (
        closing_fd(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as outside,
        contextlib.chdir("."),
    ):
        linux.unshare(linux.CLONE_NEWNS)
        try:
            linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
            with _fresh_threads(), contextlib.ExitStack() as undo:
                yield Mounts(directory, undo)
        finally:
            linux.unshare(linux.CLONE_FS)
            linux.setns(outside, linux.CLONE_NEWNS)


def loop_devices_under(directory):
    """Those whose backing file is on the same filesystem as `directory`."""
    listing = subprocess.check_output(["losetup", "-nlO", "NAME,BACK-MAJ:MIN"], text=True)
    device = Path(directory).stat().st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    return [line.split()[0] for line in listing.splitlines() if wanted in line.split()]


@contextlib.contextmanager
def _fresh_threads():
    """A thread stays in the namespace where it was started."""
    with ThreadPoolExecutor() as inside:
        asyncio.get_running_loop().set_default_executor(inside)
        try:
            yield
        finally:
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())


def _unmount(target):
    if os.path.exists(target):
        with contextlib.suppress(OSError):
            linux.umount2(target, linux.MNT_DETACH)
