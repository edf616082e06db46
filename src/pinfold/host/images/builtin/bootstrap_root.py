"""Unpacks a small Debian system, for mmdebstrap to run in.

So every host builds with Debian's own apt, mmdebstrap and keyring, whichever of them it has itself.
Trust starts at `debian-keys.asc`: those keys sign the release, which lists the hash of the package
index, which lists the hash of each package. The packages are only unpacked, and not configured.

This runs as root in a process of its own, which it ends in the new system.
"""

import concurrent.futures
import io
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pinfold.host.images.blueprint import ARCHITECTURE
from pinfold.host.images.builtin.download import DownloadError, download

SUITE = "trixie"
MIRROR = "http://deb.debian.org/debian"
KEYS = Path(__file__).with_name("debian-keys.asc")
ARCHIVES = "var/cache/apt/archives"
"""The directory where the packages stay, named as apt names them, to spare it their download."""

_WANTED = ("mmdebstrap", "mount")
_UNUSED = ("./usr/share/doc/", "./usr/share/info/", "./usr/share/locale/", "./usr/share/man/")
_DOWNLOADS_AT_ONCE = 6
_AR_MAGIC, _AR_HEADER_BYTES = b"!<arch>\n", 60

Package = Mapping[str, str]
"""A package is the fields of its entry in the index."""


def write_root(directory: str, gpg: str, mirror: str, keys: str) -> None:
    root = Path(directory)
    (root / ARCHIVES).mkdir(parents=True)
    try:
        release = _signed_release(mirror, gpg, keys, scratch=root)
        packages = _needed(_index(mirror, release))
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
            trees = list(threads.map(lambda each: _fetch(mirror, each, root), packages))
    except DownloadError as error:
        sys.exit(str(error))
    (root / "etc").mkdir()
    for name in ("etc/resolv.conf", "etc/hosts"):
        if os.path.exists(f"/{name}"):
            shutil.copyfile(f"/{name}", root / name)
    # From here on, a package's absolute symlinks cannot lead to the host's files.
    os.chroot(root)
    os.chdir("/")
    for tree in trees:
        _unpack(tree)
    for name in ("passwd", "group"):
        shutil.copyfile(f"/usr/share/base-passwd/{name}.master", f"/etc/{name}")


def fetch_with_libraries(
    names: Sequence[str], gpg: str, *, scratch: Path, suite: str = SUITE
) -> list[bytes]:
    """Return the tar of each named package's files, and of each library's that they depend on."""
    (scratch / ARCHIVES).mkdir(parents=True)
    release = _signed_release(MIRROR, gpg, str(KEYS), scratch=scratch, suite=suite)
    index = _index(MIRROR, release, suite)
    packages = [
        each
        for each in _with_dependencies(index, names)
        if each["Package"] in names or re.match(r"z?lib", each["Package"])
    ]
    with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        return list(threads.map(lambda each: _fetch(MIRROR, each, scratch), packages))


def _signed_release(mirror: str, gpg: str, keys: str, *, scratch: Path, suite: str = SUITE) -> str:
    """Return the text that the signatures cover, and nothing else that the file may hold."""
    signed = download(f"{mirror}/dists/{suite}/InRelease")
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        command = [gpg, "--homedir", home, "--batch", "--no-autostart", "--status-fd", "1"]
        subprocess.run([*command, "--import", keys], capture_output=True, check=False)
        command += ["--output", f"{home}/Release", "--verify"]
        done = subprocess.run(command, input=signed, capture_output=True, check=False)
        # Its exit status is no guide, since Debian also signs with keys that are not listed here.
        said = re.findall(rb"(?m)^\[GNUPG:\] (\w+)", done.stdout)
        if (
            b"GOODSIG" not in said
            or said.count(b"PLAINTEXT") != 1
            or {b"BADSIG", b"ERROR"} & {*said}
        ):
            details = done.stderr.decode(errors="replace")
            raise DownloadError(f"{details}The release at {mirror} is not signed by Debian.")
        text = Path(home, "Release").read_text()
    if f"\nCodename: {suite}\n" not in text:
        raise DownloadError(f"The release at {mirror} is not {suite}.")
    return text


def _index(mirror: str, release: str, suite: str = SUITE) -> list[Package]:
    directory = f"main/binary-{ARCHITECTURE}"
    if not (listed := re.search(rf"(?m)^ (\w{{64}}) +\d+ {directory}/Packages\.xz$", release)):
        raise DownloadError(f"Debian has no packages for {ARCHITECTURE}.")
    url = f"{mirror}/dists/{suite}/{directory}/by-hash/SHA256/{listed[1]}"
    text = lzma.decompress(download(url, digest=("sha256", listed[1]))).decode()
    field = re.compile(
        r"\n(Package|Version|Architecture|Essential|Provides|Pre-Depends|Depends|Filename|SHA256)"
        r": (.*)"
    )
    return [dict(field.findall(f"\n{entry}")) for entry in text.strip().split("\n\n")]


def _needed(index: list[Package]) -> list[Package]:
    """List the essential and the wanted packages, with all that they depend on."""
    essential = (each["Package"] for each in index if each.get("Essential") == "yes")
    return _with_dependencies(index, [*_WANTED, *essential])


def _with_dependencies(index: list[Package], names: Sequence[str]) -> list[Package]:
    """List packages with all that they need. One release's versions agree, so they are ignored."""
    by_name = {name: each for each in index for name in _names(each.get("Provides", ""))}
    by_name |= {each["Package"]: each for each in index}
    pending = [*names]
    needed: dict[str, Package] = {}
    while pending:
        package = by_name[pending.pop()]
        if package["Package"] not in needed:
            needed[package["Package"]] = package
            pending += _names(f"{package.get('Pre-Depends', '')},{package.get('Depends', '')}")
    return list(needed.values())


def _names(relations: str) -> list[str]:
    """List the packages in a field such as `a (>= 1) | b, c:any`. Of a choice, the first counts."""
    return re.findall(r"(?:^|,) *([a-z0-9][a-z0-9+.-]*)", relations)


def _fetch(mirror: str, package: Package, root: Path) -> bytes:
    """Download a package into the archives, and return the tar of its files."""
    deb = download(f"{mirror}/{package['Filename']}", digest=("sha256", package["SHA256"]))
    name = f"{package['Package']}_{package['Version']}_{package['Architecture']}.deb"
    (root / ARCHIVES / name.replace(":", "%3a")).write_bytes(deb)
    name, tree = next(each for each in _ar_members(deb) if each[0].startswith("data.tar"))
    # xz is the slow part, and here it runs on every processor. tarfile opens the other kinds.
    return lzma.decompress(tree) if name == "data.tar.xz" else tree


def _ar_members(archive: bytes) -> Iterator[tuple[str, bytes]]:
    file = io.BytesIO(archive.removeprefix(_AR_MAGIC))
    while header := file.read(_AR_HEADER_BYTES):
        size = int(header[48:58])
        yield header[:16].decode().rstrip(" /"), file.read(size)
        file.read(size % 2)


def _unpack(tree: bytes) -> None:
    with tarfile.open(fileobj=io.BytesIO(tree)) as tar:
        # Python's default filter is for untrusted data, and would refuse absolute symlinks.
        tar.extraction_filter = lambda member, _: member
        members = [each for each in tar if not each.name.startswith(_UNUSED)]
        for member in members:
            # Other users of the host may be able to reach the tree.
            member.mode &= 0o1777
        tar.extractall("/", members, numeric_owner=True)
