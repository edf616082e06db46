"""Holds what one instruction of a stage leaves for the next."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.control.builds.dockerfile.steps import Origin
from pinfold.control.builds.dockerfile.variables import Variables


@dataclass(slots=True)
class Scope:
    """A scope is the state of a stage, partway through its instructions."""

    config: dict[str, Any]
    """The image's settings. A value is replaced and never changed, as the base shares it."""
    env: dict[str, str]
    """The variables that the image keeps."""
    variables: Variables
    """Those, and the arguments. Of an `ENV` and an `ARG` with one name, the later wins."""
    proxies: Mapping[str, str]
    find_origin: Callable[[str], Origin]
    """Returns what a `from` names, and sees to it that such a stage is built."""
    author: str | None = None
    has_own_cmd: bool = False

    @property
    def user(self) -> str:
        return self.config.get("User") or "0"

    @property
    def cwd(self) -> str:
        return absolute(self.config.get("WorkingDir") or "/")

    def in_shell(self, *command: str) -> list[str]:
        return [*(self.config.get("Shell") or ["/bin/sh", "-c"]), *command]


def absolute(path: str, directory: str = "/") -> str:
    """Return a clean absolute path. As in Docker, `..` stops at the root."""
    return "/" + posixpath.normpath(posixpath.join(directory, path)).lstrip("/")
