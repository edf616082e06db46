"""Moves an image between a registry and an OCI layout, with skopeo."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.ids import IdRange
from pinfold.host.images.jobs.streams import size_complaint
from pinfold.host.images.jobs.tar import quoted
from pinfold.host.images.launcher import SCRATCH
from pinfold.host.images.limits import MAX_LAYERS
from pinfold.host.images.registry_failures import read_failure, read_push_failure
from pinfold.host.images.tools import ToolError, Wiring, find_tool, proxy_settings, run_tool
from pinfold.model.errors import (
    InvalidRequestError,
    TooLargeError,
    UnavailableError,
)
from pinfold.model.machine.images import Progress
from pinfold.model.units import KIB, format_size

_MAX_LENGTH = 512
_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_REGISTRY = re.compile(rf"(?P<host>{_LABEL}(?:\.{_LABEL})*)(?::[0-9]{{1,5}})?")
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"(?P<repository>{_COMPONENT}(?:/{_COMPONENT})*)"
    r"(?P<tag>:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?"
    r"(?P<digest>@sha256:[0-9a-f]{64})?"
)
LAYOUT = "layout"
"""The name of the layout in the directory of a download or an upload."""
_BLOBS = f"{LAYOUT}/blobs"
_POLL_SECONDS = 0.2
_REPORT_SECONDS = 3
_STALL_SECONDS = 120
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 16.0
_PATIENCE_SECONDS = 60.0
"""How long a registry may keep failing, without sending one more whole blob."""
_SLOWEST_PUSH = 128 * KIB
"""The bytes per second below which a push is given up. skopeo shows no progress to go by."""


@dataclass(frozen=True, slots=True)
class Reference:
    """A reference names an image in a registry, as `alpine:3` or `localhost:5000/a@sha256:...`."""

    registry: str
    """The host and any port. It is empty in a short name, which skopeo completes as Docker does."""
    image: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        first, slash, rest = text.partition("/")
        has_registry = slash and (first == "localhost" or re.search("[.:A-Z]", first))
        registry, image = (first, rest) if has_registry else ("", text)
        match = _IMAGE.fullmatch(image) if len(text) <= _MAX_LENGTH else None
        if not match or (registry and not _REGISTRY.fullmatch(registry)):
            raise InvalidRequestError(
                f"The reference {quoted(text)} does not name an image. "
                "Write it as [HOST[:PORT]/]name[:TAG][@sha256:HEX], with the name in lower case."
            )
        # skopeo refuses a tag beside a digest. Docker ignores it.
        return cls(registry, match["repository"] + (match["digest"] or match["tag"] or ":latest"))

    @classmethod
    def parse_destination(cls, text: str) -> "Reference":
        """Parse where to push. No registry is assumed, so that a slip cannot publish an image."""
        if not (parsed := cls.parse(text)).registry or "@" in text:
            raise InvalidRequestError(
                f"An image cannot be pushed to {quoted(text)}. "
                "Name the registry and no digest, as in HOST[:PORT]/name[:TAG]."
            )
        return parsed

    def __str__(self) -> str:
        return f"{self.registry}/{self.image}" if self.registry else self.image

    @property
    def host(self) -> str:
        return self.registry.partition(":")[0]

    @property
    def is_on_loopback(self) -> bool:
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def is_listed(self, registries: Sequence[str]) -> bool:
        return bool(self.registry) and self.registry in registries

    def may_skip_tls(self, insecure_registries: Sequence[str]) -> bool:
        return self.is_on_loopback or self.is_listed(insecure_registries)


@dataclass(frozen=True, slots=True)
class RegistryClient:
    """Runs skopeo as an unprivileged user, within limits of size and time."""

    ids: IdRange
    max_bytes: int
    insecure_registries: Sequence[str]

    @property
    def _uid(self) -> int:
        """Return an id that no account on the host shares, so none can inspect the process."""
        return self.ids.base + IdRange.low_size - 1

    async def download(
        self,
        reference: Reference,
        credentials: tuple[str, str] | None,
        directory: Path,
        progress: Progress,
        wiring: Wiring | None = None,
    ) -> dict[str, Path]:
        """Download an image into the empty `directory`, and return its files by name."""
        uid = self._uid
        env = _prepare_home(directory, uid, _logins(reference, credentials))
        env |= _network_settings(wiring)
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
            f"oci:{SCRATCH}/{LAYOUT}:image",
        ]
        await self._retry(
            reference,
            lambda: run_tool(argv, env=env, scratch=directory, uid=uid, wiring=wiring),
            directory,
            progress,
        )
        layout = directory / LAYOUT
        return {
            str(path.relative_to(layout)): path
            for path in _regular_files(directory)
            if path.is_relative_to(layout)
        }

    async def upload(
        self,
        reference: Reference,
        credentials: tuple[str, str] | None,
        directory: Path,
        size: int,
        progress: Progress,
        wiring: Wiring | None = None,
    ) -> str:
        """Push the layout in `directory`, of about `size` bytes, and return its digest there."""
        env = _prepare_home(directory, self._uid, _logins(reference, credentials))
        env |= _network_settings(wiring)
        verify = not reference.may_skip_tls(self.insecure_registries)
        argv = [
            find_tool("skopeo", package="skopeo"),
            "copy",
            "--quiet",
            f"--digestfile={SCRATCH}/digest",
            f"--dest-tls-verify={str(verify).lower()}",
            f"--dest-authfile={SCRATCH}/auth.json" if credentials else "--dest-no-creds",
            "--",
            f"oci:{SCRATCH}/{LAYOUT}:image",
            f"docker://{reference}",
        ]
        pause, limit = _FIRST_PAUSE_SECONDS, _STALL_SECONDS + size // _SLOWEST_PUSH
        while True:
            try:
                async with asyncio.timeout(limit):
                    await run_tool(argv, env=env, scratch=directory, uid=self._uid, wiring=wiring)
                return _pushed_digest(directory / "digest")
            except TimeoutError:
                raise UnavailableError(
                    f"The push to {reference} took over {limit} seconds. Try again later."
                ) from None
            except ToolError as error:
                failure = read_push_failure(str(reference), str(error))
            if not failure.may_pass or pause > _LONGEST_PAUSE_SECONDS:
                raise failure.kind(f"Cannot push {reference}: {failure.cause}. {failure.advice}")
            progress(f"Trying again in {pause:g} s, after: {failure.cause}")
            await asyncio.sleep(pause)
            pause *= 2

    async def _retry(
        self,
        reference: Reference,
        run: Callable[[], Coroutine[None, None, None]],
        directory: Path,
        progress: Progress,
    ) -> None:
        """Run skopeo until it succeeds, or fails for good. Each run keeps the finished blobs.

        skopeo itself waits as long as the Retry-After of a 429 asks. Its own `--retry-times` is no
        help with the rest: many versions take a 503 or a cut body for final.
        """
        whole, deadline, pause = 0, None, _FIRST_PAUSE_SECONDS
        while True:
            skopeo = asyncio.create_task(run())
            try:
                return await self._watch(skopeo, directory, progress)
            except ToolError as error:
                output = str(error)
            finally:
                skopeo.cancel()
                await uninterrupted(asyncio.gather(skopeo, return_exceptions=True))
            before, whole = whole, len(await asyncio.to_thread(_regular_files, directory / _BLOBS))
            failure = read_failure(str(reference), output, has_answered=bool(deadline or whole))
            # More blobs than an image can have are no progress: the tag changes with each try.
            if deadline is None or before < whole <= MAX_LAYERS + 1:
                deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
            if not failure.may_pass or time.monotonic() + pause > deadline:
                raise failure.kind(f"Cannot pull {reference}: {failure.cause}. {failure.advice}")
            progress(f"Trying again in {pause:g} s, after: {failure.cause}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _watch(self, skopeo: asyncio.Task[None], directory: Path, progress: Progress) -> None:
        """Wait for skopeo, and raise if the download is too large or stalls: skopeo never does."""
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


def _network_settings(wiring: Wiring | None) -> dict[str, str]:
    """Return the variables that lead skopeo to its network.

    The gateway has to see each name, and knows the upstream proxy itself. So skopeo must not use
    that, nor the C library's resolver, which may ask a daemon of the host.
    """
    return {"GODEBUG": "netdns=go"} if wiring else proxy_settings()


def _pushed_digest(path: Path) -> str:
    """Read the digest that skopeo wrote. No symlink is followed, and nothing else is passed on."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if found := re.match(rb"sha256:[0-9a-f]{64}", file.read(128)):
            return found[0].decode()
    raise UnavailableError("skopeo did not say what it pushed. Try again.")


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


def _prepare_home(directory: Path, uid: int, logins: dict[str, object]) -> dict[str, str]:
    """Make `directory` skopeo's home, and return its environment."""
    env = {"HOME": SCRATCH, "XDG_RUNTIME_DIR": SCRATCH}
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
    """Find the files and their sizes. No symlink is followed, or skopeo could offer a host file."""
    sizes = {}
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    sizes[path] = status.st_size
    return sizes
