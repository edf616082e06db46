"""The toolchain is a tree with Debian's CRIU and what it runs, which all homes share.

The tree is the root that criu sees. So the host's own packages stay as they are.
"""

import contextlib
import hashlib
import io
import os
import re
import sys
import tarfile
from pathlib import Path

from pinfold.host.images.blueprint import ARCHITECTURE
from pinfold.host.images.builtin.bootstrap_root import fetch_with_libraries
from pinfold.host.images.builtin.cache import locked_cache, require_private
from pinfold.host.images.builtin.download import DownloadError
from pinfold.host.images.image_directory import sync_tree
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.images.tools import ToolError, find_tool, proxy_settings, python_call, run_tool
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.images import Progress

CRIU, HOOK = "/usr/sbin/criu", "/usr/bin/hook"

_SUITE = "forky"
"""Debian 13's CRIU cannot dump on the newest kernels. This name stays when Debian 14 is out."""
_SPARE_SUITE = "sid"
"""Until its release, a package can drop out of that suite for a while. It stays in this one."""
_PACKAGES = ("criu", "tar", "busybox")
_WANTED = re.compile(
    r"\./usr/(sbin/criu|bin/tar|bin/busybox|lib(64)?/ld-[^/]+|lib/\w+-linux-gnu/[^/]+\.so[.\d]*)"
)
_LINKS = {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64", "usr/bin/sh": "busybox"}
_MOUNT_POINTS = ("dev", "dump", "mnt", "proc", "run", "sys", "tmp")
_SCRIPTS = {
    # criu has tar compress /dev and /dev/shm, which would take longer than all the rest.
    "/usr/bin/gzip": "exec busybox cat",
    # criu runs this between its stages, and goes on if the server answers: see criu.py.
    HOOK: 'case " $STAGES " in *" $CRTOOLS_SCRIPT_ACTION "*) ;; *) exit 0 ;; esac\n'
    'echo "$CRTOOLS_SCRIPT_ACTION $CRTOOLS_INIT_PID" > /proc/$PPID/fd/1\n'
    "read -r answer < /proc/$PPID/fd/0",
}
_RECIPE = ARCHITECTURE, _SUITE, _PACKAGES, _WANTED.pattern, _LINKS, _MOUNT_POINTS, _SCRIPTS
_NAME = f"root-{hashlib.sha256(repr(_RECIPE).encode()).hexdigest()[:16]}"


def has_toolchain(cache: Path) -> bool:
    return (cache / "criu" / _NAME).exists()


async def fetch_toolchain(cache: Path, progress: Progress) -> Path:
    """Return the tree, after fetching it into the machine's cache if it is missing."""
    directory = cache / "criu"
    root = directory / _NAME
    if root.exists():
        require_private(directory)
        return root
    async with locked_cache(directory, lambda: progress("Waiting for another download of CRIU")):
        if not root.exists():
            progress("Fetching CRIU from Debian")
            async with scratch_directory(directory / "work") as scratch:
                await _make(scratch / "root")
                await sync_tree(scratch)
                (scratch / "root").replace(root)
    return root


async def _make(root: Path) -> None:
    gpg = find_tool("gpg", package="gpg")
    try:
        await run_tool(python_call(write_tree, str(root), gpg), env=proxy_settings())
    except ToolError as error:
        raise UnavailableError(
            "Could not fetch CRIU, which the server needs once. Check that it reaches Debian's "
            f"mirror (set http_proxy if it needs one). The cause:\n{error.without_logins()}"
        ) from None


def write_tree(directory: str, gpg: str) -> None:
    """Write the tree. This runs in a process of its own, which can be cancelled."""
    root = Path(directory)
    os.umask(0o022)
    try:
        for package in _fetch(gpg, root.parent):
            _unpack(package, root)
    except DownloadError as error:
        sys.exit(str(error))
    for name, target in _LINKS.items():
        (root / name).symlink_to(target)
    for name in _MOUNT_POINTS:
        (root / name).mkdir()
    for name, script in _SCRIPTS.items():
        _write_program(root / name.lstrip("/"), f"#!/bin/sh\n{script}\n".encode())


def _fetch(gpg: str, scratch: Path) -> list[bytes]:
    for suite in (_SUITE, _SPARE_SUITE):
        with contextlib.suppress(KeyError):  # The suite lacks a package.
            return fetch_with_libraries(_PACKAGES, gpg, scratch=scratch / suite, suite=suite)
    raise DownloadError("Debian no longer has CRIU. Upgrade Pinfold.")


def _unpack(package: bytes, root: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(package)) as tar:
        for member in filter(lambda each: _WANTED.fullmatch(each.name), tar):
            path = root / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            elif content := tar.extractfile(member):
                _write_program(path, content.read())


def _write_program(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
    path.chmod(0o755)
