"""The images that sandboxes start from."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import IO, Annotated, final

from pinfold.model.units import KIB, format_size
from pinfold.sdk.content import rewindable
from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.transport.api import Api, Call, Upload
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited
from pinfold.sdk.values import StrPath, present

_IMAGES = "/pinfold/v1/images"
_PIECE_BYTES = 512 * KIB
_PIECES_PER_REPORT = 64


@dataclass(frozen=True, kw_only=True)
class ImageInfo(Record):
    name: str
    digest: str
    user: str
    cwd: str
    size: Annotated[int, Wire("sizeBytes")]
    """In bytes."""
    created_at: datetime
    builtin: bool


@final
class AsyncImages:
    """The built-in images and the project's own. `progress` gets short lines for people."""

    @staticmethod
    async def list(*, client: Client | None = None) -> Sequence[ImageInfo]:
        """Every image that a sandbox can be made from."""
        answer = await Api.of(client).json(Call("GET", _IMAGES))
        return [parse(ImageInfo, image) for image in answer["images"]]

    @staticmethod
    async def pull(
        reference: str,
        *,
        name: str | None = None,
        username: str | None = None,
        password: str | None = None,
        progress: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Have the server fetch an image from a registry. `name` defaults to the reference."""
        body = present(reference=reference, name=name, username=username, password=password)
        call = Call("POST", f"{_IMAGES}/pull", body=body, timeout=None)
        return parse(ImageInfo, (await Api.of(client).outcome(call, "images", progress))[0])

    @staticmethod
    async def import_archive(
        archive: StrPath | IO[bytes],
        *,
        name: str,
        progress: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Upload an OCI or Docker archive, as `docker save` writes it.

        The async client calls `progress` from a worker thread.
        """
        api = Api.of(client)
        with _opened(archive) as file:
            async with rewindable(api.backend, file) as content:
                start = content.tell()
                body = Upload("application/x-tar", lambda: _send(content, start, progress))
                call = Call("POST", f"{_IMAGES}/import", {"name": name}, body, timeout=None)
                return parse(ImageInfo, (await api.json(call))["image"])

    @staticmethod
    async def remove(name: str, *, client: Client | None = None) -> None:
        """Remove an image's name. Sandboxes made from it keep working."""
        await Api.of(client).json(Call("DELETE", _IMAGES, {"name": name}))


def _opened(archive: StrPath | IO[bytes]) -> AbstractContextManager[IO[bytes]]:
    return open(archive, "rb") if isinstance(archive, str | os.PathLike) else nullcontext(archive)


def _send(
    content: IO[bytes], start: int, progress: Callable[[str], object] | None
) -> Iterator[bytes]:
    total = content.seek(0, os.SEEK_END) - start
    content.seek(start)
    for count, piece in enumerate(iter(lambda: content.read(_PIECE_BYTES), b"")):
        if progress and count % _PIECES_PER_REPORT == 0:
            progress(f"Sent {format_size(count * _PIECE_BYTES)} of {format_size(total)}")
        yield piece
    if progress:
        progress("Unpacking")


@final
class Images:
    """The built-in images and the project's own. `progress` gets short lines for people."""

    list = static(waited(AsyncImages.list))
    pull = static(waited(AsyncImages.pull))
    import_archive = static(waited(AsyncImages.import_archive))
    remove = static(waited(AsyncImages.remove))
