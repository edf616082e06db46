"""Makes the commands that start a kernel, run code in it, interrupt it and stop it.

A command carries its program and its request in variables. So any image with Python will do, and
neither the code nor its variables show in `ps`, the list of commands or the audit log.
"""

import base64
import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from pinfold.model.errors import InvalidRequestError
from pinfold.model.interpreter import PACKAGES
from pinfold.model.interpreter.records import KernelError

CONTROL_SECONDS = 300
"""The time that a call which runs no code may take."""
SPARE_SECONDS = 60
"""The time that a command has beyond its code's timeout, which the keeper enforces."""

_MAX_REQUEST = 2**20
_VARIABLE_BYTES = 120_000  # Linux takes 128 KiB in one.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LOADER = "import os; exec(os.environ.pop('PINFOLD_KERNEL_CALLER'))"


class Limits(NamedTuple):
    """Limits say how much of a cell's output is kept."""

    head: int
    """The first characters of each stream, beside the last ones in `tail`."""
    tail: int
    results: int
    result_bytes: int
    formats: tuple[str, ...] = ()
    """The media types to keep, if not all."""


class KernelCall(NamedTuple):
    """A call is a command to run in the sandbox, whose stdout `replies` reads."""

    argv: list[str]
    env: dict[str, str]
    timeout: float | None


def run(
    name: str, code: str, env: Mapping[str, str], timeout: float | None, limits: Limits
) -> KernelCall:
    if timeout is not None and not timeout > 0:
        raise InvalidRequestError("The timeout must be more than 0 seconds.")
    for key, value in env.items():
        if not isinstance(value, str) or not key or "=" in key or "\0" in key + value:
            raise InvalidRequestError(f"The variable {key!r} needs a plain name, and text.")
    fields = {"code": code, "env": dict(env), "timeout": timeout, "limits": limits._asdict()}
    return _call("run", name, fields, timeout and timeout + SPARE_SECONDS)


def start(
    name: str, *, restart: bool = False, python: str | None = None, cwd: str | None = None
) -> KernelCall:
    """Start a kernel unless it runs.

    This is never part of `run`: killing a command kills all that it started.
    """
    programs = {file: _source(file) for file in ("keeper.py", "kernel.py")}
    fields = {"programs": programs, "packages": PACKAGES, "python": python, "cwd": cwd}
    return _call("restart" if restart else "start", name, fields, CONTROL_SECONDS)


def control(action: Literal["interrupt", "stop", "list"], name: str = "all") -> KernelCall:
    return _call(action, name, {}, CONTROL_SECONDS)


def no_python() -> KernelError:
    return KernelError(
        "Running code needs python3 on PATH, and this image has none. Install Python 3.9 or later "
        "and ipykernel, as with `apt-get install python3-ipykernel` or `apk add py3-ipykernel`.",
        code="no_python",
    )


def _call(
    action: str, name: str, fields: Mapping[str, object], timeout: float | None
) -> KernelCall:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"A kernel's name has up to 64 letters, digits, - and _, unlike {name[:80]!r}."
        )
    try:
        request = json.dumps(
            {"action": action, "name": name, **fields}, ensure_ascii=False
        ).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError("The code holds half of a surrogate pair. Remove it.") from None
    if len(request) > _MAX_REQUEST:
        raise InvalidRequestError(
            f"Code and its variables may have {_MAX_REQUEST:,} bytes. Put the data in a file."
        )
    text = base64.b64encode(request).decode()
    env = {"PINFOLD_KERNEL_CALLER": _source("caller.py")}
    for number, at in enumerate(range(0, len(text), _VARIABLE_BYTES)):
        env[f"PINFOLD_KERNEL_REQUEST_{number:02}"] = text[at : at + _VARIABLE_BYTES]
    return KernelCall(["python3", "-I", "-c", _LOADER, "kernel", action, name], env, timeout)


@cache
def _source(file: str) -> str:
    return (Path(__file__).with_name("inside") / file).read_text()
