"""Finds this machine's image in an OCI layout or a Docker archive, and checks its documents."""

import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pinfold.host.ids import IdRange
from pinfold.host.images.blueprint import PLATFORM, Blueprint, ImageSettings, Layer, digest_of
from pinfold.host.images.jobs.streams import Allowance
from pinfold.host.images.jobs.tar import quoted
from pinfold.host.images.limits import (
    MAX_DOCUMENT_BYTES,
    MAX_ENV_BYTES,
    MAX_INDEX_DEPTH,
    MAX_LAYERS,
    MAX_MANIFESTS,
)
from pinfold.host.linux.process import STANDARD_PATH
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.machine.image_config import ImageConfig, malformed
from pinfold.model.units import format_size

Files = Mapping[str, Path]
"""A layout's files by name. Manifests can refer only to these, and never to a host path."""

_NAMED_BY_DIGEST = re.compile(r"blobs/sha256/([0-9a-f]{64})|([0-9a-f]{64})\.json")
_BASELINE_VARIANTS = ("", "v1", "v8")
_REFERRER_MARKS = {"io.containerd.manifest.subject", "vnd.docker.reference.type"}
_CONFIG_TYPES = (
    "",
    "application/octet-stream",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.oci.image.config.v1+json",
)
_Value = TypeVar("_Value")


def read_blueprint(files: Files) -> Blueprint:
    """Find the image and verify its documents. Its layers are verified as they are unpacked."""
    if "index.json" in files and _member(index := _load(files, "index.json"), "manifests", list):
        return _from_oci_index(files, index)
    if "manifest.json" in files:
        return _from_docker_manifest(files, _load(files, "manifest.json"))
    raise InvalidRequestError(
        "The archive lists no image in an index.json or a manifest.json. "
        "Make it with docker save, or with skopeo copy to oci-archive:FILE."
    )


def _from_oci_index(files: Files, index: object) -> Blueprint:
    documents = Allowance(
        MAX_MANIFESTS,
        f"The archive lists over {MAX_MANIFESTS} manifests. Save one image to each archive.",
    )
    images = dict(_images_in(files, index, documents, MAX_INDEX_DEPTH))
    if len(images) > 1:
        raise _several_images()
    if not images:
        raise InvalidRequestError(
            "This holds no image, but only artifacts such as signatures or attestations. "
            "Use the image that they belong to."
        )
    (manifest,) = images.values()
    layers = [_blob_name(each) for each in _member(manifest, "layers", list)]
    return _assemble(files, _blob_name(_member(manifest, "config", dict)), layers)


def _images_in(
    files: Files, index: object, documents: Allowance, depth: int
) -> Iterator[tuple[str, object]]:
    """Yield the name and manifest of each image for this machine. An inner index offers one."""
    if not depth:
        raise TooLargeError(f"The image's indexes nest over {MAX_INDEX_DEPTH} deep. Flatten them.")
    for name in _for_this_machine(index):
        documents.spend(1)
        document = _load(files, name)
        if isinstance(document, dict) and "manifests" in document:
            yield from itertools.islice(_images_in(files, document, documents, depth - 1), 1)
        elif not _is_artifact(document):
            yield name, document


def _for_this_machine(index: object) -> list[str]:
    """List the blobs of an index that may run here. Those for newer CPUs are a last resort."""
    listed = (each for each in _member(index, "manifests", list) if not _is_referrer(each))
    offers = [(_member(each, "platform", dict), each) for each in listed]
    usable = [(on, each) for on, each in offers if not on or _platform_of(on) == PLATFORM]
    if offers and not usable:
        raise _wrong_platform(", ".join(sorted({_platform_of(on) for on, _ in offers})))
    # An entry without a platform may be an artifact, so it must not push out an image.
    has_baseline = any(on and _is_baseline(on) for on, _ in usable)
    chosen = (each for on, each in usable if _is_baseline(on) or not has_baseline)
    return list(dict.fromkeys(map(_blob_name, chosen)))


def _is_baseline(platform: Mapping[str, object]) -> bool:
    return platform.get("variant", "") in _BASELINE_VARIANTS


def _is_referrer(descriptor: object) -> bool:
    """Say whether an index marks an entry as being about an image. Its blob may be absent."""
    marks = _member(descriptor, "annotations", dict).keys() & _REFERRER_MARKS
    return bool(marks) or _member(descriptor, "platform", dict).get("os") == "unknown"


def _is_artifact(manifest: object) -> bool:
    """Say whether a manifest holds something else than files to run, such as a signature."""
    config = _member(_member(manifest, "config", dict), "mediaType", str)
    layers = (_member(each, "mediaType", str) for each in _member(manifest, "layers", list))
    return (
        _member(manifest, "artifactType", str) not in _CONFIG_TYPES
        or config not in _CONFIG_TYPES
        or any(kind and ".image." not in kind and "tar" not in kind for kind in layers)
    )


def _from_docker_manifest(files: Files, images: object) -> Blueprint:
    if not isinstance(images, list) or not images:
        raise malformed("manifest.json")
    if len(images) > 1:
        raise _several_images()
    names = [_member(images[0], "Config", str), *_member(images[0], "Layers", list)]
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
    return "blobs/" + _checked_digest(_member(descriptor, "digest", str)).replace(":", "/")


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


def _member(document: object, key: str, kind: type[_Value]) -> _Value:
    """Return `document[key]`, or the empty value of its kind if it is absent or null."""
    if not isinstance(document, dict):
        raise malformed(f"object around {key!r}")
    value = document.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise malformed(f"field {key!r}")
    return value


def _checked_digest(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("sha256:[0-9a-f]{64}", value):
        raise InvalidRequestError(
            f"The image holds {quoted(str(value))} in place of a sha256 digest. Export it again."
        )
    return value


def _platform_of(document: object) -> str:
    return f"{_member(document, 'os', str) or 'linux'}/{_member(document, 'architecture', str)}"


def _wrong_platform(offered: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The image is for {quoted(offered)}, but this machine runs {PLATFORM}. "
        f"Use an image built for {PLATFORM}."
    )


def read_config(config: object) -> tuple[list[str], ImageSettings]:
    """Check an image's configuration, and return its diff ids and its settings."""
    if _platform_of(config) != PLATFORM:
        raise _wrong_platform(_platform_of(config))
    diff_ids = _member(_member(config, "rootfs", dict), "diff_ids", list)
    section, author = _member(config, "config", dict), _member(config, "author", str)
    settings = settings_of(ImageConfig.from_oci(section, author=author))
    return [_checked_digest(each) for each in diff_ids], settings


def settings_of(config: ImageConfig) -> ImageSettings:
    """Check that commands can start as a configuration says, and fill in what it leaves out."""
    return ImageSettings(_user(config.user), _env(config.env), _cwd(config.cwd), config)


def _user(spelled: str) -> str:
    user, _, group = spelled.partition(":")
    parts = [user or "root", group] if group else [user or "root"]
    for part in parts:
        if not re.fullmatch(r"[^\s:-][^\s:]{0,255}", part):
            raise malformed("USER")
        if re.fullmatch("[0-9]+", part) and int(part) >= IdRange.size:
            raise InvalidRequestError(
                f"The image's USER has the id {part}, but a sandbox has ids up to "
                f"{IdRange.size - 1}. Build it with a lower id."
            )
    return ":".join(parts)


def _env(texts: Sequence[str]) -> dict[str, str]:
    if sum(len(text.encode()) + 1 for text in texts) > MAX_ENV_BYTES:
        raise TooLargeError(f"The image's ENV is over {format_size(MAX_ENV_BYTES)}. Shorten it.")
    pairs = (text.partition("=") for text in texts)
    return {"PATH": STANDARD_PATH} | {name: value for name, sign, value in pairs if name and sign}


def _cwd(spelled: str) -> str:
    if len(spelled.encode()) >= 4096:
        raise malformed("WORKDIR")
    return posixpath.normpath("/" + spelled.lstrip("/"))
