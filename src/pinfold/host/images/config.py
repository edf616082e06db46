"""Check an image's configuration, and take its settings and diff ids from it."""

import platform
import posixpath
import re
from typing import Any, TypeVar

from pinfold.host.ids import IdRange
from pinfold.host.images.blueprint import Settings
from pinfold.host.images.jobs.tar import quoted
from pinfold.host.images.limits import MAX_ENV_BYTES
from pinfold.host.linux.process import STANDARD_PATH
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.units import format_size

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
"""This machine's, as both OCI and Debian spell it."""
PLATFORM = f"linux/{ARCHITECTURE}"

_Value = TypeVar("_Value")


def malformed(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"The image's {field} is malformed. Build or export it again.")


def member(document: object, key: str, kind: type[_Value]) -> _Value:
    """`document[key]`, or the empty value of its kind if it is absent or null."""
    if not isinstance(document, dict):
        raise malformed(f"object around {key!r}")
    value = document.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise malformed(f"field {key!r}")
    return value


def checked_digest(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("sha256:[0-9a-f]{64}", value):
        raise InvalidRequestError(
            f"The image holds {quoted(str(value))} in place of a sha256 digest. Export it again."
        )
    return value


def platform_of(document: object) -> str:
    return f"{member(document, 'os', str) or 'linux'}/{member(document, 'architecture', str)}"


def wrong_platform(offered: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The image is for {quoted(offered)}, but this machine runs {PLATFORM}. "
        f"Use an image built for {PLATFORM}."
    )


def read_config(config: object) -> tuple[list[str], Settings]:
    if platform_of(config) != PLATFORM:
        raise wrong_platform(platform_of(config))
    diff_ids = member(member(config, "rootfs", dict), "diff_ids", list)
    section = member(config, "config", dict)
    settings = Settings(
        user=_user(_text(member(section, "User", str), "USER")),
        env=_env(member(section, "Env", list)),
        cwd=_cwd(_text(member(section, "WorkingDir", str), "WORKDIR")),
    )
    return [checked_digest(each) for each in diff_ids], settings


def _text(value: object, field: str) -> str:
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise malformed(field)
    return value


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


def _env(assignments: list[Any]) -> dict[str, str]:
    texts = [_text(each, "ENV") for each in assignments]
    if sum(len(text.encode()) + 1 for text in texts) > MAX_ENV_BYTES:
        raise TooLargeError(f"The image's ENV is over {format_size(MAX_ENV_BYTES)}. Shorten it.")
    pairs = (text.partition("=") for text in texts)
    return {"PATH": STANDARD_PATH} | {name: value for name, sign, value in pairs if name and sign}


def _cwd(spelled: str) -> str:
    if len(spelled.encode()) >= 4096:
        raise malformed("WORKDIR")
    return posixpath.normpath("/" + spelled.lstrip("/"))
