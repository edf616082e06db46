"""Has the server build a Dockerfile, and answers its call for the context."""

import base64
import contextlib
import hashlib
import os
import socket
import stat
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pinfold.model.build_context import as_bytes, group_digest, grouped
from pinfold.model.dockerignore import DockerIgnore, ignore_file_names
from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError, TooLargeError
from pinfold.model.units import MIB, format_size
from pinfold.sdk.builds.context import LocalContext
from pinfold.sdk.builds.records import BuildError, BuildEvent, as_build_error
from pinfold.sdk.transport.api import Api, Call, Upload, connection_lost
from pinfold.sdk.transport.backends.contract import TransportError
from pinfold.sdk.values import Json

_BUILDS = "/pinfold/v1/builds"
_USUAL_NAMES = ("Dockerfile", "Containerfile")
_MAX_FILE_BYTES = MIB


class Sources(NamedTuple):
    """These are what a build takes from this machine."""

    body: Json
    """The Dockerfile, as fields of the request."""
    context: LocalContext


def read_sources(
    context: str | os.PathLike[str],
    dockerfile: str | os.PathLike[str] | None,
    text: str | None,
    exclude: Callable[[str], bool] | None,
) -> Sources:
    """Read the Dockerfile and the ignore file, but nothing else of the context yet."""
    if not os.path.isdir(root := os.path.realpath(context)):
        raise InvalidRequestError(f"The context {os.fspath(context)!r} is not a directory.")
    if dockerfile is not None and text is not None:
        raise InvalidRequestError("Give dockerfile or dockerfile_text, not both.")
    usual = [os.path.join(context, name) for name in _USUAL_NAMES]
    path = os.fspath(dockerfile or next(filter(os.path.lexists, usual), usual[0]))
    own_ignore, shared_ignore = ignore_file_names(path)
    ignore_files = [own_ignore] if text is None else []
    if text is None:
        if (content := _read(path, root)) is None:
            raise InvalidRequestError(f"There is no file {path!r}. Name the Dockerfile to build.")
        text = content.decode(errors="surrogateescape")
    ignore = DockerIgnore()
    for each in (*ignore_files, os.path.join(context, shared_ignore)):
        if (content := _read(each, root)) is not None:
            ignore = DockerIgnore.parse(content, each)
            break
    where = "\0".join((socket.gethostname(), root, os.path.abspath(path)))
    body = {
        "dockerfile": text,
        "dockerfileName": os.path.basename(path),
        "contextKey": hashlib.sha256(as_bytes(where)).hexdigest(),
    }
    return Sources(body, LocalContext(root, ignore, exclude))


def _read(path: str, root: str) -> bytes | None:
    """Read a small file, if it exists. One in the context must not lead out of it."""
    real, given = os.path.realpath(path), os.path.abspath(path)
    if not _is_within(real, root) and _passes_through(given, root):
        raise InvalidRequestError(
            f"{path!r} leads out of the context by a symlink. Replace the link with a copy."
        )
    try:
        if stat.S_ISDIR(mode := os.stat(path).st_mode) or (
            _is_within(real, root) and not stat.S_ISREG(mode)
        ):
            raise InvalidRequestError(f"{path!r} is not a file.")
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        return None
    if len(content) > _MAX_FILE_BYTES:
        raise TooLargeError(f"{path!r} is over {format_size(_MAX_FILE_BYTES)}. Shorten it.")
    return content


def _passes_through(path: str, root: str) -> bool:
    while (parent := os.path.dirname(path)) != path:
        if _is_within(os.path.realpath(path := parent), root):
            return True
    return False


def _is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(os.path.join(root, ""))


def secrets_body(secrets: Mapping[str, str | bytes]) -> Json:
    return {
        key: base64.b64encode(as_bytes(value) if isinstance(value, str) else value).decode()
        for key, value in secrets.items()
    }


async def run_build(
    api: Api, name: str, sources: Sources, options: Json, show: Callable[[BuildEvent], object]
) -> Json:
    """Run a build to its end, and return the image."""
    call = Call("POST", _BUILDS, {"name": name}, {**sources.body, **options}, timeout=None)
    try:
        async with contextlib.aclosing(api.records(call)) as records:
            async for record in records:
                if "images" in record:
                    image: Json = record["images"][0]
                    return image
                if "context" in record:
                    # If the build is no longer waiting, its last record says why.
                    with contextlib.suppress(NotFoundError):
                        await _send_context(api, sources.context, record["context"], show)
                elif "kind" in record:
                    show(BuildEvent(record["kind"], record["text"]))
    except PinfoldError as error:
        if error.code == BuildError.default_code:
            raise as_build_error(error) from None
        raise
    raise connection_lost(TransportError("the stream ended early"))


async def _send_context(
    api: Api, context: LocalContext, wanted: Json, show: Callable[[BuildEvent], object]
) -> None:
    path, digests = f"{_BUILDS}/{wanted['id']}/context", wanted["groups"]

    def differing_groups() -> dict[int, dict[str, str]]:
        groups = enumerate(grouped(context.stamps(wanted["patterns"]), len(digests)))
        return {number: each for number, each in groups if group_digest(each) != digests[number]}

    upload = Upload("application/x-tar", bytes)
    if differing := await api.backend.offload(differing_groups):
        theirs: dict[str, str] = {}
        async for record in api.records(Call("GET", path, {"group": [*differing]})):
            theirs |= record["stamps"]
        ours = {name: stamp for group in differing.values() for name, stamp in group.items()}
        removed = sorted(theirs.keys() - ours.keys())
        changed = {name: stamp for name, stamp in ours.items() if theirs.get(name) != stamp}
        size = format_size(context.size_of(changed))
        show(BuildEvent("status", f"Sending the context: {len(changed):,} new or changed, {size}"))
        upload = Upload(upload.content_type, lambda: context.changes(removed, changed))
    await api.json(Call("PUT", path, body=upload, timeout=None))
