"""Download an image from a registry as an OCI layout, with skopeo."""

import asyncio
import base64
import contextlib
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.ids import IdRange
from pinfold.host.images.config import PLATFORM
from pinfold.host.images.jobs.streams import size_complaint
from pinfold.host.images.launcher import SCRATCH
from pinfold.host.images.reference import Reference
from pinfold.host.images.scratch import uninterrupted
from pinfold.host.images.tools import ToolError, find_tool, proxy_settings, run_tool
from pinfold.model.errors import (
    InvalidRequestError,
    NotFoundError,
    PinfoldError,
    StorageFullError,
    TooLargeError,
    UnavailableError,
)
from pinfold.model.images import Progress
from pinfold.model.units import format_size

_POLL_SECONDS = 0.2
_REPORT_SECONDS = 3
_STALL_SECONDS = 120
_FAILURES: list[tuple[str, type[PinfoldError], str]] = [
    ("no space left", StorageFullError, "Free some space, then try again."),
    ("no image found in", InvalidRequestError, f"Use an image built for {PLATFORM}."),
    (
        "unauthorized|authentication required|denied|invalid username",
        NotFoundError,
        "Check the name; if the image is private, give a username and password that may read it.",
    ),
    (
        r"manifest unknown|name unknown|not found|(status|code):? 404",
        NotFoundError,
        "Check the name and the tag.",
    ),
    (
        "x509|HTTP response to HTTPS",
        InvalidRequestError,
        "Have the operator trust the registry's certificate, or list it as an insecure registry.",
    ),
    (
        r"toomanyrequests|too many requests|(status|code):? 5\d\d|timeout|reset by peer",
        UnavailableError,
        "Try again later.",
    ),
]


@dataclass(frozen=True, slots=True)
class RegistryClient:
    ids: IdRange
    max_bytes: int
    insecure_registries: Sequence[str]

    async def download(
        self,
        reference: Reference,
        credentials: tuple[str, str] | None,
        directory: Path,
        progress: Progress,
    ) -> dict[str, Path]:
        """Fill the empty `directory`, and return the layout's files by name."""
        # An id that no account on the host shares, so none can inspect the process.
        uid = self.ids.base + IdRange.size - 1
        env = _furnish(directory, uid, _logins(reference, credentials))
        verify = not reference.may_skip_tls(self.insecure_registries)
        argv = [
            find_tool("skopeo", package="skopeo"),
            "copy",
            "--quiet",
            "--remove-signatures",
            "--dest-oci-accept-uncompressed-layers",
            f"--src-tls-verify={str(verify).lower()}",
            f"--src-authfile={SCRATCH}/auth.json" if credentials else "--src-no-creds",
            "--",
            f"docker://{reference}",
            f"oci:{SCRATCH}/layout:image",
        ]
        skopeo = asyncio.create_task(run_tool(argv, env=env, scratch=directory, uid=uid))
        try:
            await self._watch(skopeo, directory, progress)
        except ToolError as error:
            raise _explain(reference, str(error)) from None
        finally:
            skopeo.cancel()
            await uninterrupted(asyncio.gather(skopeo, return_exceptions=True))
        layout = directory / "layout"
        return {
            str(path.relative_to(layout)): path
            for path in _regular_files(directory)
            if path.is_relative_to(layout)
        }

    async def _watch(self, skopeo: asyncio.Task[None], directory: Path, progress: Progress) -> None:
        """Wait for skopeo, which would itself accept any amount of data at any pace."""
        size, grown_at, reported_at = 0, time.monotonic(), time.monotonic()
        while not skopeo.done():
            await asyncio.wait([skopeo], timeout=_POLL_SECONDS)
            before, size = size, sum((await asyncio.to_thread(_regular_files, directory)).values())
            now = time.monotonic()
            if size > self.max_bytes:
                raise TooLargeError(size_complaint(self.max_bytes))
            if size != before:
                grown_at = now
                if now - reported_at >= _REPORT_SECONDS:
                    reported_at = now
                    progress(f"Downloaded {format_size(size)}")
            elif now - grown_at > _STALL_SECONDS:
                raise UnavailableError(
                    f"The registry sent nothing for {_STALL_SECONDS} seconds. Try again later."
                )
        skopeo.result()


def _logins(reference: Reference, credentials: tuple[str, str] | None) -> dict[str, object]:
    if credentials is None:
        return {}
    if not reference.registry:
        raise InvalidRequestError(
            "A password goes only to a registry that the reference names. "
            f"Write it in full, as HOST/{reference}."
        )
    username, password = credentials
    if not username or ":" in username:
        raise InvalidRequestError("The username is empty or contains a colon. Correct it.")
    login = f"{username}:{password}".encode(errors="replace")
    return {reference.registry: {"auth": base64.b64encode(login).decode()}}


def _furnish(directory: Path, uid: int, logins: dict[str, object]) -> dict[str, str]:
    """Make `directory` skopeo's home, and return its environment."""
    env = {**proxy_settings(), "HOME": SCRATCH, "XDG_RUNTIME_DIR": SCRATCH}
    (directory / "auth.json").write_text(json.dumps({"auths": logins}))
    if "SSL_CERT_DIR" in os.environ:
        env["SSL_CERT_DIR"] = os.environ["SSL_CERT_DIR"]
    if os.path.isfile(bundle := os.environ.get("SSL_CERT_FILE", "")):
        # Copied, because the original may be where only root can read it.
        shutil.copyfile(bundle, directory / "ca.pem")
        env["SSL_CERT_FILE"] = f"{SCRATCH}/ca.pem"
    for path in (*directory.iterdir(), directory):
        os.chown(path, uid, uid)
    return env


def _regular_files(directory: Path) -> dict[Path, int]:
    """Their sizes. No symlink is followed, so a subverted skopeo cannot offer a host file."""
    sizes = {}
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    sizes[path] = status.st_size
    return sizes


def _explain(reference: Reference, output: str) -> PinfoldError:
    cause = output.splitlines()[-1]
    if logged := re.search('msg="(.*)"', cause):
        cause = logged[1].replace('\\"', '"')
    cause = cause.removeprefix(f"initializing source docker://{reference}: ")
    # The server's network may hold services that are not registries: do not relay their pages.
    cause = re.split(r"response body|unexpected HTTP response|: invalid character", cause)[0][:500]
    # An image's name may hold any word, so only the other words are clues.
    clues = " ".join(word for word in output.split() if "/" not in word)
    for pattern, kind, fix in _FAILURES:
        if re.search(pattern, clues, re.IGNORECASE):
            return kind(f"Cannot pull {reference}: {cause}. {fix}")
    return InvalidRequestError(
        f"Cannot pull {reference}: {cause}. Check the name, and that the server reaches it."
    )
