"""Lists, pulls, imports and removes the images that sandboxes start from."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import IO, Annotated, final

from pinfold.model.units import KIB, format_size
from pinfold.sdk.content import rewindable
from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.storage.archives import Archive, open_archive
from pinfold.sdk.transport.api import Api, Call, Upload
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited
from pinfold.sdk.values import present

_IMAGES = "/pinfold/v1/images"
_PIECE_BYTES = 512 * KIB
_PIECES_PER_REPORT = 64


@dataclass(frozen=True, kw_only=True)
class ImageInfo(Record):
    """Describes an image that sandboxes start from, with the user and directory that they get."""

    name: str
    digest: str
    user: str
    cwd: str
    size: Annotated[int, Wire("sizeBytes")]
    """Its size in bytes."""
    created_at: datetime
    builtin: bool
    outdated: bool = False
    """Whether it is a built-in image of an earlier release, which `pinfold setup` replaces."""


@final
class AsyncImages:
    """Manages the project's images. `progress` is called with short status messages."""

    @staticmethod
    async def list(*, client: Client | None = None) -> Sequence[ImageInfo]:
        """List every image that a sandbox can be made from, the built-in ones included."""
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
        archive: Archive,
        *,
        name: str,
        progress: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Upload an OCI or Docker archive, as `docker save` writes it.

        The async client calls `progress` from a worker thread.
        """
        api = Api.of(client)
        with await open_archive(api, archive) as file:
            async with rewindable(api.backend, file) as content:
                start = content.tell()
                body = Upload("application/x-tar", lambda: _send(content, start, progress))
                call = Call("POST", f"{_IMAGES}/import", {"name": name}, body, timeout=None)
                return parse(ImageInfo, (await api.json(call))["image"])

    @staticmethod
    async def remove(name: str, *, client: Client | None = None) -> None:
        """Remove an image's name. Sandboxes made from it keep working."""
        await Api.of(client).json(Call("DELETE", _IMAGES, {"name": name}))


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
    """Manages the project's images. `progress` is called with short status messages."""

    list = static(waited(AsyncImages.list))
    pull = static(waited(AsyncImages.pull))
    import_archive = static(waited(AsyncImages.import_archive))
    remove = static(waited(AsyncImages.remove))
