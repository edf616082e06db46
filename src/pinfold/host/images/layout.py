"""Writes an image as an OCI layout with one layer, which `docker load` reads too."""

import asyncio
import contextlib
import hashlib
import json
import re
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import NamedTuple

from pinfold.host.images.blueprint import ARCHITECTURE, digest_of
from pinfold.host.images.registry import Reference
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io import tar
from pinfold.model.machine.image_config import ImageConfig

LayerSource = Callable[[], AsyncGenerator[bytes]]
"""Streams the tar of an image's files, with the same bytes each time."""

_MEDIA = "application/vnd.oci.image"
_BLOBS = "blobs/sha256"
_REF_NAME = re.compile(r"[A-Za-z0-9]+(?:(?:[-._:@+/]|--)[A-Za-z0-9]+)*")


class _Blob(NamedTuple):
    """A blob is a file of a layout, which is named after its digest."""

    digest: str
    size: int

    @classmethod
    def of(cls, content: bytes) -> "_Blob":
        return cls(digest_of(content), len(content))

    @property
    def path(self) -> str:
        return f"{_BLOBS}/{self.digest.removeprefix('sha256:')}"

    def descriptor(self, kind: str) -> dict[str, object]:
        return {"mediaType": f"{_MEDIA}.{kind}", "digest": self.digest, "size": self.size}


async def stream_archive(
    name: str, config: ImageConfig, source: LayerSource
) -> AsyncGenerator[bytes]:
    """Stream a layout as tar. The layer is read twice, since its name and size must come first."""
    layer = await _measure(source, lambda chunk: None)
    directories = (_header(f"{path}/", tar.DIRECTORY, 0) for path in ("blobs", _BLOBS))
    documents = (
        _header(path, tar.FILE, len(content)) + content + tar.padding(len(content))
        for path, content in _documents(name, config, layer).items()
    )
    yield b"".join((*directories, *documents, _header(layer.path, tar.FILE, layer.size)))
    async with contextlib.aclosing(source()) as chunks:
        async for chunk in chunks:
            yield chunk
    yield tar.padding(layer.size) + tar.END


async def write_directory(directory: Path, config: ImageConfig, source: LayerSource) -> int:
    """Make a layout at `directory`, and return the size of its layer."""
    (directory / _BLOBS).mkdir(parents=True)
    with (draft := directory / "layer").open("xb") as file:
        layer = await _measure(source, file.write)
    draft.replace(directory / layer.path)
    for path, content in _documents("image", config, layer).items():
        (directory / path).write_bytes(content)
    return layer.size


async def _measure(source: LayerSource, keep: Callable[[bytes], object]) -> _Blob:
    checksum, size = hashlib.sha256(), 0

    def take(chunk: bytes) -> None:
        checksum.update(chunk)
        keep(chunk)

    async with contextlib.aclosing(source()) as chunks:
        async for chunk in chunks:
            size += len(chunk)
            await asyncio.to_thread(take, chunk)
    return _Blob(f"sha256:{checksum.hexdigest()}", size)


def _documents(name: str, config: ImageConfig, layer: _Blob) -> dict[str, bytes]:
    """Return all files of the layout but the layer. They hold no date, so they never change."""
    settings = _encode(
        **({"author": config.author} if config.author else {}),
        architecture=ARCHITECTURE,
        os="linux",
        config=config.to_oci(),
        rootfs={"type": "layers", "diff_ids": [layer.digest]},
        history=[{"created": "1970-01-01T00:00:00Z", "created_by": "pinfold"}],
    )
    manifest = _encode(
        schemaVersion=2,
        mediaType=f"{_MEDIA}.manifest.v1+json",
        config=_Blob.of(settings).descriptor("config.v1+json"),
        layers=[layer.descriptor("layer.v1.tar")],
    )
    tags = _docker_tags(name)
    names = {"org.opencontainers.image.ref.name": name} if _REF_NAME.fullmatch(name) else {}
    names |= {"io.containerd.image.name": tags[0]} if tags else {}
    listed = _Blob.of(manifest).descriptor("manifest.v1+json") | {"annotations": names}
    for_docker = {"Config": _Blob.of(settings).path, "RepoTags": tags, "Layers": [layer.path]}
    return {
        "oci-layout": _encode(imageLayoutVersion="1.0.0"),
        "index.json": _encode(schemaVersion=2, manifests=[listed]),
        "manifest.json": json.dumps([for_docker]).encode(),
        _Blob.of(manifest).path: manifest,
        _Blob.of(settings).path: settings,
    }


def _docker_tags(name: str) -> list[str]:
    """Return the name with a tag, or nothing if Docker would refuse it."""
    try:
        return [] if "@" in name else [str(Reference.parse(name))]
    except InvalidRequestError:
        return []


def _encode(**members: object) -> bytes:
    return json.dumps(members, separators=(",", ":")).encode()


def _header(path: str, kind: bytes, size: int) -> bytes:
    mode = 0o755 if kind == tar.DIRECTORY else 0o644
    return tar.encode(tar.Header(path.encode(), kind, mode, 0, 0, 0, size, b"", {}))
