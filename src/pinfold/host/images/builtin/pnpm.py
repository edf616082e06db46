"""Lays pnpm out as `npm install --global pnpm` does, so that npm can upgrade or remove it.

npm itself is not used, because the image's Node may not run on the host.
"""

import base64
import io
import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from pinfold.host.images.blueprint import ARCHITECTURE
from pinfold.host.images.builtin.download import DownloadError, download
from pinfold.model.egress.policy import Mirror

MAJOR = 12
REGISTRY = Mirror("npm", "https://registry.npmjs.org/")

_BINARY_PACKAGE = "@pnpm/exe.linux-" + {"amd64": "x64"}.get(ARCHITECTURE, ARCHITECTURE)
_SHORT_LISTING = "application/vnd.npm.install-v1+json, application/json;q=0.8"


def install(registry: Mirror, prefix: Path) -> None:
    """Install the newest pnpm of `MAJOR` that the registry has for this processor."""
    wrappers, binaries = (_versions(registry, name) for name in ("pnpm", _BINARY_PACKAGE))
    offered = [v for v in wrappers if v in binaries and re.fullmatch(rf"{MAJOR}\.\d+\.\d+", v)]
    if not offered:
        raise DownloadError(f"{registry.url} has no pnpm {MAJOR}.")
    version = max(offered, key=lambda each: [*map(int, each.split("."))])
    home = prefix / "lib/node_modules/pnpm"
    for name, mode, content in _files(registry, wrappers[version]):
        _write(home / name, mode, content)
    binary = next(each for name, _, each in _files(registry, binaries[version]) if name == "pnpm")
    # As the package's install script does, put the binary in place of each command.
    _write(home / "pnpm", 0o755, binary)
    for command in ("pnpm", "pn", "pnpx", "pnx"):
        if command != "pnpm":
            (home / command).unlink(missing_ok=True)
            (home / command).hardlink_to(home / "pnpm")
        (prefix / "bin" / command).symlink_to(f"../lib/node_modules/pnpm/{command}")


def _versions(registry: Mirror, package: str) -> dict[str, Any]:
    url = f"{registry.url.rstrip('/')}/{package.replace('/', '%2f')}"
    listing = download(url, headers={"Accept": _SHORT_LISTING, **_login(registry, url)})
    return dict(json.loads(listing)["versions"])


def _files(registry: Mirror, release: Any) -> Iterator[tuple[str, int, bytes]]:
    """Yield the name, mode and content of each file of a release. Packages have no links."""
    url, (algorithm, _, value) = (
        release["dist"]["tarball"],
        release["dist"]["integrity"].partition("-"),
    )
    if urlsplit(url).scheme not in ("https", urlsplit(registry.url).scheme):
        raise DownloadError(f"{registry.url} lists {url}, which is not an HTTPS address.")
    digest = algorithm, base64.b64decode(value).hex()
    content = download(url, digest=digest, headers=_login(registry, url))
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        for member in tar:
            _, *parts = PurePosixPath(member.name).parts
            if ".." in parts:
                raise DownloadError(f"{url} has a file outside its package.")
            if member.isfile() and (file := tar.extractfile(member)):
                yield "/".join(parts), member.mode, file.read()


def _login(registry: Mirror, url: str) -> dict[str, str]:
    is_there = urlsplit(url)[:2] == urlsplit(registry.url)[:2]
    return {"Authorization": registry.authorization} if registry.authorization and is_there else {}


def _write(path: Path, mode: int, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o755 if mode & 0o100 else 0o644)
