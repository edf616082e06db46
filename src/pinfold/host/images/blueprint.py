"""Describes what an image is made of, and computes the digest that follows from that."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pinfold.model.machine.image_config import ImageConfig

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
"""This machine's architecture, as both OCI and Debian spell it."""
PLATFORM = f"linux/{ARCHITECTURE}"


@dataclass(frozen=True, slots=True)
class ImageSettings:
    """The settings are the user, environment and directory that an image's commands start with."""

    user: str
    env: Mapping[str, str]
    cwd: str
    stated: ImageConfig | None = None
    """The configuration that these follow from. Built-in images and older ones have none."""

    @property
    def config(self) -> ImageConfig:
        return self.stated or ImageConfig.plain(self.user, self.env, self.cwd)


@dataclass(frozen=True, slots=True)
class Layer:
    """A layer is a tar of changes to an image. Its digests are mere claims until it is unpacked."""

    path: Path
    diff_id: str
    """The digest of the tar, uncompressed."""
    digest: str | None = None
    """The digest of the file, where its source states one."""


class Blueprint(NamedTuple):
    """A blueprint is the layers and settings of an image that has not been unpacked yet."""

    layers: Sequence[Layer]
    settings: ImageSettings


def digest_of(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def image_digest(diff_ids: Sequence[str], settings: ImageSettings) -> str:
    """Hash an image's layers and settings. Compression and dates do not affect the digest."""
    user, env, cwd, config = settings.user, settings.env, settings.cwd, settings.config
    identity: list[object] = [list(diff_ids), user, sorted(env.items()), cwd]
    # An image that states no more than those has the digest that every release gives it.
    if config != ImageConfig.plain(user, env, cwd):
        identity += [config.to_oci(), config.author]
    return digest_of(json.dumps(identity, separators=(",", ":"), sort_keys=True).encode())
