"""A container's root filesystem, and the directories attached to it later."""

import asyncio
import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pinfold.host.engines.container.spec import MOUNT_POINTS
from pinfold.host.engines.contract import Attachment
from pinfold.host.guest import GUEST_PROGRAM
from pinfold.host.ids import IdRange
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import InvalidRequestError

STAGING = Path("/run/pinfold")
"""Empty on the host. Each server mounts its own tmpfs there, in its own mount namespace, because
runc sets a container up as sandbox root, which cannot enter PINFOLD_HOME."""
STAGED_GUEST = STAGING / "guest"
KVM = Path("/dev/kvm")

# Without redirect_dir, renaming a directory of the image fails. The other two would tie the upper
# layer to this copy of the image, and it must move to other machines.
_OVERLAY_OPTIONS = "redirect_dir=on,index=off,metacopy=off"


def mount_staging() -> None:
    STAGING.mkdir(exist_ok=True)
    linux.mount("pinfold", STAGING, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=711")
    # A copy, so that upgrading the package does not change the program under running sessions.
    shutil.copyfile(GUEST_PROGRAM, STAGED_GUEST)
    # A program that its user cannot read starts out safe from that user's ptrace.
    STAGED_GUEST.chmod(0o711)


@contextlib.contextmanager
def mounted_root(target: Path, *, image: Path, layer: Path, ids: IdRange) -> Iterator[None]:
    """Keep the overlay at `target` just long enough for runc to take it.

    The container then holds the only mount, which goes when it does. Mounts kept here would also
    be copied into every later container, slowing each start.
    """
    work = layer.with_name("work")
    work.mkdir(exist_ok=True)
    # Real directories here hide any symlink by which an image could steer runc's mounts.
    for name in MOUNT_POINTS:
        _ensure_directory(layer / name, ids)
    target.mkdir()
    with contextlib.ExitStack() as stack:
        # By descriptor: a path may hold a comma or a colon, and the sandbox can read these options.
        options = [
            f"{key}=/proc/self/fd/{stack.enter_context(closing_fd(os.open(path, os.O_PATH)))}"
            for key, path in (("lowerdir", image), ("upperdir", layer), ("workdir", work))
        ]
        data = ",".join([*options, _OVERLAY_OPTIONS])
        linux.mount("overlay", target, "overlay", linux.MS_NODEV | linux.MS_NOATIME, data)
    try:
        yield
    finally:
        linux.umount2(target, linux.MNT_DETACH)


@contextlib.contextmanager
def read_only_root(target: Path, *, source: Path) -> Iterator[None]:
    target.mkdir()
    with (
        closing_fd(linux.open_tree(source)) as tree,
        closing_fd(os.open(target, os.O_PATH)) as place,
    ):
        inert = linux.MOUNT_ATTR_NODEV | linux.MOUNT_ATTR_NOSUID
        linux.mount_setattr(tree, linux.MOUNT_ATTR_RDONLY | inert)
        linux.move_mount(tree, place)
    try:
        yield
    finally:
        linux.umount2(target, linux.MNT_DETACH)


def stage_kvm(owner: int) -> Path:
    """A node of our own for /dev/kvm, so that the host's keeps its owner and mode."""
    node = STAGING / "devices" / "kvm"
    if not node.parent.exists():
        node.parent.mkdir()
        linux.mount("pinfold", node.parent, "tmpfs", linux.MS_NOSUID, "mode=711,size=4k")
        os.mknod(node, stat.S_IFCHR | 0o600, KVM.stat().st_rdev)
        os.chown(node, owner, owner)
    return node


def _ensure_directory(path: Path, ids: IdRange) -> None:
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            return
        path.unlink()
    path.mkdir(mode=0o755)
    os.chown(path, ids.base, ids.base)


async def attach(pid: int, attachments: Sequence[Attachment]) -> None:
    # Entering a mount namespace changes a thread for good, so this one is never used again.
    thread = ThreadPoolExecutor(1)
    try:
        await asyncio.get_running_loop().run_in_executor(thread, _attach, pid, attachments)
    finally:
        thread.shutdown(wait=False)


def _attach(pid: int, attachments: Sequence[Attachment]) -> None:
    with contextlib.ExitStack() as stack:
        trees = []
        for attachment in attachments:
            tree = stack.enter_context(closing_fd(linux.open_tree(attachment.source)))
            # While it is detached: afterwards, only the sandbox's namespace could change it.
            read_only = linux.MOUNT_ATTR_RDONLY if attachment.read_only else 0
            linux.mount_setattr(tree, linux.MOUNT_ATTR_NODEV | read_only)
            trees.append(tree)
        namespace = stack.enter_context(closing_fd(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)))
        linux.unshare(linux.CLONE_FS)
        linux.setns(namespace, linux.CLONE_NEWNS)
        for attachment, tree in zip(attachments, trees, strict=True):
            with closing_fd(_open_without_symlinks(attachment.path)) as target:
                linux.move_mount(tree, target)


def _open_without_symlinks(path: str) -> int:
    fd = os.open("/", os.O_PATH)
    for name in filter(None, path.split("/")):
        with closing_fd(fd) as parent:
            try:
                fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            except OSError as error:
                if error.errno not in (errno.ENOTDIR, errno.ELOOP):
                    raise
                raise InvalidRequestError(
                    f"mounts: in {path!r}, {name!r} is a symlink or a file. Pick another path."
                ) from None
    return fd
