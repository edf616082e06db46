"""Find this machine's image among the files of an OCI layout or a Docker archive."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pinfold.host.images.blueprint import Blueprint, Layer, digest_of
from pinfold.host.images.config import (
    PLATFORM,
    checked_digest,
    malformed,
    member,
    platform_of,
    read_config,
    wrong_platform,
)
from pinfold.host.images.jobs.tar import quoted
from pinfold.host.images.limits import MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, MAX_LAYERS
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.units import format_size

Files = Mapping[str, Path]
"""By name in the layout. Documents choose among these, and so can never name a host path."""

_NAMED_BY_DIGEST = re.compile(r"blobs/sha256/([0-9a-f]{64})|([0-9a-f]{64})\.json")
_BASELINE_VARIANTS = ("", "v1", "v8")


def read_blueprint(files: Files) -> Blueprint:
    """Documents are verified here; layers are verified as they are unpacked."""
    if "index.json" in files and member(index := _load(files, "index.json"), "manifests", list):
        return _from_oci_index(files, index)
    if "manifest.json" in files:
        return _from_docker_manifest(files, _load(files, "manifest.json"))
    raise InvalidRequestError(
        "The archive lists no image in an index.json or a manifest.json. "
        "Make it with docker save, or with skopeo copy to oci-archive:FILE."
    )


def _from_oci_index(files: Files, index: object) -> Blueprint:
    names = _for_this_machine(index)
    if len(names) > 1:
        raise _several_images()
    for _ in range(MAX_INDEX_DEPTH):
        document = _load(files, names[0])
        if not member(document, "manifests", list):
            layers = [_blob_name(each) for each in member(document, "layers", list)]
            return _assemble(files, _blob_name(member(document, "config", dict)), layers)
        names = _for_this_machine(document)
    raise TooLargeError(f"The image's indexes nest over {MAX_INDEX_DEPTH} deep. Flatten them.")


def _for_this_machine(index: object) -> list[str]:
    """The blobs in an index that may run here. Those for newer processors are a last resort."""
    offers = [(member(each, "platform", dict), each) for each in member(index, "manifests", list)]
    usable = [(on, each) for on, each in offers if not on or platform_of(on) == PLATFORM]
    if not usable:
        raise wrong_platform(", ".join(sorted({platform_of(on) for on, _ in offers})))
    baseline = [(on, each) for on, each in usable if on.get("variant", "") in _BASELINE_VARIANTS]
    return list(dict.fromkeys(_blob_name(each) for _, each in baseline or usable))


def _from_docker_manifest(files: Files, images: object) -> Blueprint:
    if not isinstance(images, list) or not images:
        raise malformed("manifest.json")
    if len(images) > 1:
        raise _several_images()
    names = [member(images[0], "Config", str), *member(images[0], "Layers", list)]
    if not all(isinstance(name, str) for name in names):
        raise malformed("manifest.json")
    config, *layers = map(posixpath.normpath, names)
    return _assemble(files, config, layers)


def _assemble(files: Files, config: str, layers: Sequence[str]) -> Blueprint:
    if len(layers) > MAX_LAYERS:
        raise TooLargeError(f"The image has over {MAX_LAYERS} layers. Squash some of them.")
    diff_ids, settings = read_config(_load(files, config))
    if len(diff_ids) != len(layers):
        raise malformed("list of diff ids")
    pairs = zip(layers, diff_ids, strict=True)
    return Blueprint(
        [Layer(_find(files, name), diff_id, _digest_in(name)) for name, diff_id in pairs], settings
    )


def _blob_name(descriptor: object) -> str:
    return "blobs/" + checked_digest(member(descriptor, "digest", str)).replace(":", "/")


def _digest_in(name: str) -> str | None:
    match = _NAMED_BY_DIGEST.fullmatch(name)
    return f"sha256:{match[1] or match[2]}" if match else None


def _find(files: Files, name: str) -> Path:
    if name not in files:
        raise InvalidRequestError(
            f"The image refers to {quoted(name)}, which it does not contain. "
            f"Export it again with all its layers for {PLATFORM}."
        )
    return files[name]


def _load(files: Files, name: str) -> Any:
    path = _find(files, name)
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise TooLargeError(
            f"The image's document {quoted(name)} is over {format_size(MAX_DOCUMENT_BYTES)}. "
            "Build it with less metadata."
        )
    content = path.read_bytes()
    if _digest_in(name) not in (digest_of(content), None):
        raise InvalidRequestError(
            f"The content of {name} does not have that digest. "
            "It is damaged or forged: get the image again from its source."
        )
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        raise malformed(f"document {quoted(name)}") from None


def _several_images() -> InvalidRequestError:
    return InvalidRequestError("The archive holds several images. Save one image to each archive.")
