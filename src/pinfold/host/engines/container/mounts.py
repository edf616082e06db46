"""The worker calls these functions to mount a running container's root, drives and build mounts."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from pinfold.host.engines.container.staging import MOUNT_POINTS, NEXT_ROOT
from pinfold.host.engines.contract import Attachment, Bind, Plan, Tmpfs
from pinfold.host.ids import IdRange
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import InvalidRequestError

# Without redirect_dir, renaming a directory of the image fails. The other two would tie the upper
# layer to this copy of the image, and it must move to other machines.
_OVERLAY_OPTIONS = {"redirect_dir": "on", "index": "off", "metacopy": "off"}


def mount_overlay_root(
    namespace: str, image: str, layer: str, ids: IdRange, gets_etc: bool, pausable: bool
) -> None:
    """Swap in an overlay as the root. The mount is the container's alone, and ends with it."""
    _swap_root(namespace, _overlay(Path(image), Path(layer), ids, gets_etc, pausable))


def mount_overlay_for_restore(namespace: str, plan: Plan, ids: IdRange, path: str) -> None:
    """Mount a container's overlay at `path` in criu's namespace."""
    with closing_fd(_overlay(plan.image, plan.layer, ids, True, True)) as root, _inside(namespace):
        _move(root, path)


def open_writable_copy(namespace: int, path: str) -> int:
    """Return a detached, writable copy of one of a container's read-only mounts."""
    with linux.visiting(namespace, "mnt"), closing_fd(linux.open_tree(path)) as tree:
        linux.mount_setattr(tree, 0, cleared=linux.MOUNT_ATTR_RDONLY)
        return os.dup(tree)


def mount_read_only_root(namespace: str, source: Path) -> None:
    _swap_root(namespace, _detached_copy(source, linux.MOUNT_ATTR_RDONLY | linux.MOUNT_ATTR_NOSUID))


def _swap_root(namespace: str, root: int) -> None:
    """Make the detached mount `root` the container's root, and close that descriptor."""
    with closing_fd(root), _inside(namespace):
        _move(root, f"/{NEXT_ROOT}")
        for name in MOUNT_POINTS:
            with closing_fd(os.open(f"/{name}", os.O_PATH)) as tree:
                _move(tree, f"/{NEXT_ROOT}/{name}")
        os.chdir(f"/{NEXT_ROOT}")
        # The kernel moves the guest's root and working directory along with this thread's.
        linux.pivot_root(".", ".")
        linux.umount2(".", linux.MNT_DETACH)


def _overlay(image: Path, layer: Path, ids: IdRange, gets_etc: bool, pausable: bool) -> int:
    # Real directories here hide any symlink by which an image could steer the mounts, or the
    # files that are written for the session.
    for name in (*MOUNT_POINTS, "etc") if gets_etc else MOUNT_POINTS:
        _ensure_directory(layer / name, ids)
    work = layer.with_name("work")
    work.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Layers go by descriptor: a path may hold a comma or colon, and the sandbox can read it.
        layers = {
            key: f"/proc/self/fd/{stack.enter_context(closing_fd(os.open(path, os.O_PATH)))}"
            for key, path in (("lowerdir", image), ("upperdir", layer), ("workdir", work))
        }
        attributes = linux.MOUNT_ATTR_NODEV | linux.MOUNT_ATTR_NOATIME
        # criu finds a watched file by its device and inode, which only xino makes the overlay's.
        numbering = {"xino": "on"} if pausable else {}
        return linux.fsmount("overlay", layers | _OVERLAY_OPTIONS | numbering, attributes)


def _ensure_directory(path: Path, ids: IdRange) -> None:
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            return
        path.unlink()
    path.mkdir(mode=0o755)
    os.chown(path, ids.base, ids.base)


def attach(namespace: str, attachments: Sequence[Attachment]) -> None:
    with contextlib.ExitStack() as stack:
        trees = []
        for attachment in attachments:
            read_only = linux.MOUNT_ATTR_RDONLY if attachment.read_only else 0
            # Access times are off, or a writer that only read would count as having written.
            tree = _detached_copy(attachment.source, linux.MOUNT_ATTR_NOATIME | read_only)
            trees.append(stack.enter_context(closing_fd(tree)))
        stack.enter_context(_inside(namespace))
        for attachment, tree in zip(attachments, trees, strict=True):
            _move(tree, attachment.path)


def mount_inside(namespace: str, mount: Bind | Tmpfs, ids: IdRange) -> None:
    """Mount memory or one of a container's own paths, to which no file of the host can be added."""
    with _inside(namespace), closing_fd(_open_file_or_directory(mount.target)) as target:
        if isinstance(mount, Tmpfs):
            owner = {"uid": str(ids.base), "gid": str(ids.base)}
            inert = linux.MOUNT_ATTR_NODEV | linux.MOUNT_ATTR_NOSUID
            tree = linux.fsmount("tmpfs", mount.options | owner, inert)
        else:
            # No program runs yet that could put a symlink there after this check.
            os.close(_open_file_or_directory(mount.source))
            read_only = linux.MOUNT_ATTR_RDONLY if mount.read_only else 0
            tree = _detached_copy(Path(mount.source), read_only)
        with closing_fd(tree):
            linux.move_mount(tree, target)


def unmount_inside(namespace: str, paths: Sequence[str]) -> None:
    with _inside(namespace):
        for directory, name in map(os.path.split, paths):
            # The command may have moved a mount's parent, and left anything in its place.
            with (
                contextlib.suppress(OSError, InvalidRequestError),
                closing_fd(_open_without_symlinks(directory)) as parent,
            ):
                os.fchdir(parent)
                linux.umount2(name, linux.MNT_DETACH | linux.UMOUNT_NOFOLLOW)


def _open_file_or_directory(path: str) -> int:
    directory, name = os.path.split(path)
    with closing_fd(_open_without_symlinks(directory)) as parent:
        if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            raise InvalidRequestError(f"mounts: {path!r} is a symlink. Pick another path.")
        return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)


def _detached_copy(source: Path, attributes: int) -> int:
    with closing_fd(linux.open_tree(source)) as tree:
        # Flags are set while it is detached: later, only the sandbox's namespace could.
        linux.mount_setattr(tree, linux.MOUNT_ATTR_NODEV | attributes)
        return os.dup(tree)


@contextlib.contextmanager
def _inside(namespace: str) -> Iterator[None]:
    with closing_fd(os.open(namespace, os.O_RDONLY)) as opened, linux.visiting(opened, "mnt"):
        yield


def _move(tree: int, path: str) -> None:
    with closing_fd(_open_without_symlinks(path)) as target:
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
