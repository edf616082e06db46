"""Parses the value of `RUN --mount`."""

import csv
import posixpath
import re
from collections.abc import Mapping
from typing import cast, get_args

from pinfold.control.builds.dockerfile.scope import Scope, absolute
from pinfold.control.builds.dockerfile.steps import (
    BindMount,
    CacheMount,
    Context,
    Mount,
    Scratch,
    SecretMount,
    Sharing,
    TmpfsMount,
)
from pinfold.control.builds.dockerfile.syntax import suggestion
from pinfold.model.units import parse_size

# Docker accepts an id on any mount, and `ro` or `rw` on a secret, to no effect.
_OPTIONS = {
    "bind": ("target", "source", "from", "rw", "id"),
    "cache": ("target", "id", "sharing", "from", "source", "rw", "mode", "uid", "gid"),
    "secret": ("id", "source", "target", "env", "required", "mode", "uid", "gid", "rw"),
    "tmpfs": ("target", "size", "rw", "id"),
}
_ALIASES = {
    "src": "source",
    "dst": "target",
    "destination": "target",
    "readwrite": "rw",
    "readonly": "ro",
}
_MAX_ID = 2**32 - 2


def parse_mount(scope: Scope, written: str) -> Mount:
    options = _options(scope, written)
    kind = options.pop("type", "bind").lower()
    if kind == "ssh":
        raise ValueError(
            "a mount of type ssh is not supported. Give the step a key with "
            "--mount=type=secret, or fetch over HTTPS"
        )
    if kind not in _OPTIONS:
        raise ValueError(f"no mount has the type {kind!r}. {suggestion(kind, [*_OPTIONS])}")
    for key in options:
        if key not in _OPTIONS[kind]:
            raise ValueError(f"a {kind} mount has no {key!r}. {suggestion(key, _OPTIONS[kind])}")
    return {"bind": _bind, "cache": _cache, "secret": _secret, "tmpfs": _tmpfs}[kind](
        scope, options
    )


def _options(scope: Scope, written: str) -> dict[str, str]:
    """Return the options under their main names, with `ro` turned into `rw`."""
    try:
        fields = next(csv.reader([written], strict=True))
    except csv.Error as error:
        raise ValueError(f"the mount is not a list with commas: {error}") from None
    options = {}
    for field in fields:
        key, has_value, value = field.partition("=")
        key = _ALIASES.get(key.lower(), key.lower())
        if not has_value:
            if key not in ("ro", "rw", "required"):
                raise ValueError(f"write the mount's option {field!r} as NAME=VALUE")
            value = "true"
        if key != "from":
            value = scope.variables.expand(value)
        if key == "ro":
            key, value = "rw", str(not _is_true(value))
        options[key] = value
    return options


def _bind(scope: Scope, options: Mapping[str, str]) -> Mount:
    return BindMount(
        _target(scope, options.get("target")),
        origin=scope.find_origin(options["from"]) if options.get("from") else Context(),
        source=absolute(options.get("source", "")),
        writable=_is_true(options.get("rw", "false")),
    )


def _cache(scope: Scope, options: Mapping[str, str]) -> Mount:
    target = _target(scope, options.get("target"))
    sharing = options.get("sharing", "shared").lower()
    if sharing not in get_args(Sharing):
        raise ValueError(f"a cache's sharing is shared, private or locked, not {sharing!r}")
    name, source = options.get("id") or target, absolute(options.get("source", ""))
    if not options.get("from") and source != "/":
        name, source = name + source, "/"  # It names a directory within the cache.
    return CacheMount(
        target,
        id=name,
        sharing=cast(Sharing, sharing),
        writable=_is_true(options.get("rw", "true")),
        origin=scope.find_origin(options["from"]) if options.get("from") else Scratch(),
        source=source,
        mode=_mode(options.get("mode", "755")),
        uid=_id(options, "uid"),
        gid=_id(options, "gid"),
    )


def _secret(scope: Scope, options: Mapping[str, str]) -> Mount:
    if options.get("id") and options.get("source"):
        raise ValueError("a secret mount has an id or a source, and not both. Remove the source")
    target, variable = options.get("target"), options.get("env") or None
    if not (name := options.get("id") or options.get("source") or posixpath.basename(target or "")):
        raise ValueError("a secret mount needs an id. Write --mount=type=secret,id=NAME")
    if variable and "=" in variable:
        raise ValueError(f"{variable!r} cannot name a variable, as it has a `=`")
    if not target and not variable:
        target = f"/run/secrets/{posixpath.basename(name)}"
    return SecretMount(
        name,
        target=_target(scope, target) if target else None,
        variable=variable,
        required=_is_true(options.get("required", "false")),
        mode=_mode(options.get("mode", "400")),
        uid=_id(options, "uid"),
        gid=_id(options, "gid"),
    )


def _tmpfs(scope: Scope, options: Mapping[str, str]) -> Mount:
    if not _is_true(options.get("rw", "true")):
        raise ValueError("a tmpfs mount that is read-only is not supported. Remove the option")
    return TmpfsMount(
        _target(scope, options.get("target")), parse_size(options.get("size", "0")) or None
    )


def _target(scope: Scope, path: str | None) -> str:
    # With no target, Docker mounts on the working directory.
    if (target := absolute(path or ".", scope.cwd)) == "/":
        raise ValueError("a mount needs a target other than `/`. Add target=PATH")
    return target


def _is_true(value: str) -> bool:
    if value.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(f"write true or false in the mount, not {value!r}")
    return value.lower() in ("true", "t", "1")


def _mode(value: str) -> int:
    if not re.fullmatch("0*[0-7]{1,4}", value):
        raise ValueError(f"a mount's mode is octal, such as 0755, not {value!r}")
    return int(value, 8)


def _id(options: Mapping[str, str], key: str) -> int:
    value = options.get(key, "0")
    if not re.fullmatch("[0-9]{1,10}", value) or int(value) > _MAX_ID:
        raise ValueError(f"a mount's {key} is a number, not {value!r}")
    return int(value)
