"""Makes a copy of Debian's sshd that runs in any image, as it has its own libraries and loader."""

import io
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pinfold.host.images.builtin.bootstrap_root import SUITE, fetch_with_libraries
from pinfold.host.images.builtin.cache import LayerRecipe
from pinfold.host.images.builtin.download import DownloadError
from pinfold.host.images.tools import ToolError, find_tool, proxy_settings, python_call, run_tool
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.images import Progress

PLACE = "/dev/sshd"
"""The directory in which a sandbox finds the layer's files. No snapshot holds /dev."""

_REVISION = 1
"""The revision of the layer. Raise it with each change to the files that it lays out."""
_PACKAGES = ("openssh-server", "openssh-client", "libnss-wrapper")
_PROGRAMS = ("sshd", "sshd-session", "sshd-auth", "scp")
_PRELOADED = "libnss_wrapper.so"
_CODE = re.compile(r"\./usr/(s?bin|lib/openssh|lib/\w+-linux-gnu)/[^/]+")
_LOADER = re.compile(rb"/lib(?:64)?/(ld-linux[\w.-]+)\0")
_EMPTY_DIRECTORY = b"/run/sshd\0"
"""An sshd that runs as root insists on a directory here, which would end up in snapshots."""


async def _make(scratch: Path, _: Sequence[Mirror], progress: Progress) -> Path:
    progress("Fetching OpenSSH from Debian")
    tar, gpg = scratch / "openssh.tar", find_tool("gpg", package="gpg")
    try:
        await run_tool(python_call(write_layer, str(tar), gpg), env=proxy_settings())
    except ToolError as error:
        raise UnavailableError(
            "Could not fetch OpenSSH, which the server needs once. Check that it reaches Debian's "
            f"mirror (set http_proxy if it needs one). The cause:\n{error.without_logins()}"
        ) from None
    return tar


def write_layer(target: str, gpg: str) -> None:
    """Write the layer's tar. This runs in a process of its own, which can be cancelled."""
    (files := Path(target).with_name("files")).mkdir()
    try:
        for tree in fetch_with_libraries(_PACKAGES, gpg, scratch=files.parent):
            _unpack_code(tree, files)
    except DownloadError as error:
        sys.exit(str(error))
    loader = _LOADER.search((files / "sshd").read_bytes())
    assert loader
    shutil.copy(files / loader[1].decode(), files / "ld.so")
    names = {"ld.so", _PRELOADED, *_PROGRAMS}
    for name in (_PRELOADED, *_PROGRAMS):
        names |= _libraries_of(files / name)
    for name in _PROGRAMS:
        code = _repoint((files / name).read_bytes(), loader[0], f"{PLACE}/ld.so")
        (files / name).write_bytes(_repoint(code, _EMPTY_DIRECTORY, PLACE))
    with tarfile.open(target, "w") as tar:
        for name in sorted(names):
            entry, content = tarfile.TarInfo(name), (files / name).read_bytes()
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))


def _unpack_code(tree: bytes, directory: Path) -> None:
    """Put a package's programs and libraries side by side in one directory."""
    with tarfile.open(fileobj=io.BytesIO(tree)) as tar:
        for member in tar:
            if not _CODE.fullmatch(member.name):
                continue
            path = directory / PurePosixPath(member.name).name
            if member.issym():
                path.symlink_to(PurePosixPath(member.linkname).name)
            elif content := tar.extractfile(member):
                path.write_bytes(content.read())
                path.chmod(0o755)


def _libraries_of(program: Path) -> set[str]:
    """Ask the loader which libraries a program needs, in turn too."""
    directory = str(program.parent)
    argv = [f"{directory}/ld.so", "--library-path", directory, "--list", str(program)]
    listing = subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout
    return set(re.findall(r"(?m)^\s*(lib\S+) => ", listing))


def _repoint(code: bytes, old: bytes, path: str) -> bytes:
    """Replace a path that is compiled into a program by one that is no longer."""
    assert len(path) < len(old)
    return code.replace(old, path.encode().ljust(len(old), b"\0"))


OPENSSH = LayerRecipe("openssh", [SUITE, _PACKAGES, _REVISION], _make)
