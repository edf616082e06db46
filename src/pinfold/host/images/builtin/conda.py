"""Installs conda-forge packages and packs them as a layer.

This runs in a process of its own, because rattler's threads cannot be cancelled.
"""

import asyncio
import os
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from pinfold.host.images.builtin.account import UID

REVISION = 1
"""The revision of the layer. Raise it with each change to the files that this module lays out."""

_PREFIX = "opt/conda-forge"
LOCAL = "usr/local"
_PROGRAMS = ("node", "uv", "uvx")
"""The programs to link onto PATH. The whole prefix is not, as its openssl would hide Debian's."""
_UNUSED = ("conda-meta", "share/doc", "share/man", "man")
_IMAGE_GLIBC = "2.41"


def write_layer(target: str, *specs: str) -> None:
    scratch = Path(target).parent
    root = scratch / "root"
    install(specs, root / _PREFIX, scratch / "downloads")
    _expose(root / _PREFIX, root / LOCAL)
    with tarfile.open(target, "w") as tar:
        tar.add(root / _PREFIX, _PREFIX, filter=normalize)
        tar.add(root / LOCAL, LOCAL, filter=normalize)


def install(specs: Sequence[str], prefix: Path, downloads: Path) -> None:
    """Install packages under `prefix`, or end the process with the reason."""
    try:
        asyncio.run(_install(specs, prefix, downloads))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


async def _install(specs: Sequence[str], prefix: Path, downloads: Path) -> None:
    # Imported here, so that the server never loads it.
    import rattler

    config = rattler.Config.load_from_default_locations("pinfold")
    # Solved for the image's C library, not for the host's.
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (("__unix", "0"), ("__linux", "5.12"), ("__glibc", _IMAGE_GLIBC))
    ]
    gateway = rattler.Gateway.from_config(config, cache_dir=downloads / "index")
    records = await rattler.solve(["conda-forge"], specs, gateway, virtual_packages=system)
    await rattler.install(
        records,
        prefix,
        cache_dir=downloads / "packages",
        alternative_target_prefix=f"/{_PREFIX}",
        execute_link_scripts=False,
        show_progress=False,
        config=config,
    )


def _expose(prefix: Path, local: Path) -> None:
    """Put the programs on PATH, and make npm an ordinary global package that can upgrade itself."""
    for name in ("bin", "lib"):
        (local / name).mkdir(parents=True)
    for name in _PROGRAMS:
        (local / "bin" / name).symlink_to(f"/{_PREFIX}/bin/{name}")
    for link in list((prefix / "bin").iterdir()):
        if link.is_symlink() and "node_modules" in link.readlink().parts:
            link.rename(local / "bin" / link.name)
    (prefix / "lib/node_modules").rename(local / "lib/node_modules")
    (prefix / "etc").mkdir(exist_ok=True)
    (prefix / "etc/npmrc").write_text(f"prefix=/{LOCAL}\n")


def normalize(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Give an entry the owner and mode that it has in the image, or leave it out."""
    if os.path.relpath(entry.name, _PREFIX) in _UNUSED:
        return None
    entry.uid = entry.gid = UID if entry.name.startswith(LOCAL) else 0
    entry.uname = entry.gname = ""
    entry.mode &= 0o755
    entry.mtime = int(entry.mtime)
    return entry
