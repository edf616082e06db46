"""Describes images as plain data, and names the built-in ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pinfold.model.machine.image_config import ImageConfig

DEFAULT_IMAGE = "default"
RUNTIMES = ("node24", "node22", "python3.13")
BUILTIN_IMAGES = (DEFAULT_IMAGE, *RUNTIMES)

Progress = Callable[[str], None]
"""Receives one short line for people about each step of a long job."""


@dataclass(frozen=True, slots=True)
class Image:
    """An image is a read-only base filesystem, with the settings that its commands start from."""

    digest: str
    """The id: `sha256:` and 64 hex digits. Equal digests mean equal files and settings."""
    user: str
    """The default user, never empty, in OCI's form: `name`, `uid`, `name:group` or `uid:gid`."""
    env: Mapping[str, str]
    cwd: str
    """The absolute path at which commands start."""
    size_bytes: int
    config: ImageConfig
    """All that its maker stated, such as its command and its ports."""
    like_builtin: bool = False
    """Whether it is a built-in image or made from one, and so gets the same mirrors and stores.

    Its own files say so, which lets that travel in any archive. It must therefore earn no trust.
    """
