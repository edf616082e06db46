"""Runs the programs that fetch and build images, each under `launcher`."""

import asyncio
import collections
import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pinfold.host.cancellation import uninterrupted
from pinfold.host.images import launcher
from pinfold.host.linux.distribution import how_to_install
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import STANDARD_PATH, find_program, spawn
from pinfold.model.egress.places import RESOLV_CONF
from pinfold.model.errors import UnavailableError

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_DOWNLOAD_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR")
_KEPT_LINES = 30
_MAX_LINE_BYTES = 2000

Wiring = Callable[[int], contextlib.AbstractAsyncContextManager[None]]
"""Connects a process's empty network namespace to the gateway, for the time of a block."""


class ToolError(Exception):
    """A tool failed. The text is the end of its output."""

    def without_logins(self) -> str:
        """Return the message less the login of any URL in it, such as a proxy's."""
        return re.sub(r"://[^/\s]*@", "://", str(self))


def find_tool(name: str, *, package: str) -> str:
    if path := find_program(name):
        return path
    raise UnavailableError(f"{name} is not installed. {how_to_install(package)}")


def proxy_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.lower() in _PROXY_VARIABLES}


def download_settings() -> dict[str, str]:
    """Return the variables that lead a tool of root's to the proxy, the CAs and its settings."""
    found = {name: os.environ[name] for name in _DOWNLOAD_VARIABLES if name in os.environ}
    return found | proxy_settings()


def python_call(function: Callable[..., Any], *arguments: str) -> list[str]:
    """Return the command that calls a module-level function in a new interpreter."""
    program = (
        f"import sys; sys.path[:] = {json.dumps(list(filter(None, sys.path)), ensure_ascii=False)};"
        f"from {function.__module__} import {function.__name__} as call; call(*sys.argv[1:])"
    )
    return [sys.executable, "-I", "-S", "-u", "-X", "utf8", "-c", program, *arguments]


async def run_tool(
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    scratch: Path | None = None,
    root: Path | None = None,
    uid: int = 0,
    on_line: Callable[[str], None] | None = None,
    wiring: Wiring | None = None,
) -> None:
    """Run `argv`, which sees `scratch` at `launcher.SCRATCH`. Raises ToolError if it fails.

    `root` takes the place of the host's files. However the call ends, the tool's processes and
    mounts are gone by then. `wiring` takes the place of the host's network, and needs `scratch`.
    """
    resolver = None
    if wiring:
        assert scratch
        resolver = _write_resolver(scratch)
    places = (str(each or "") for each in (scratch, root, resolver))
    command = python_call(launcher.main, str(os.getpid()), str(uid), *places, *argv)
    environment = {"PATH": STANDARD_PATH, "LANG": "C.UTF-8", **(env or {})}
    last_lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
    read_end, write_end = os.pipe()
    with closing_fd(read_end):
        try:
            process = spawn(command, [None, write_end, write_end], environment)
        finally:
            os.close(write_end)
        try:
            lines = _lines(read_end)
            # Until the launcher says this, its network namespace is the host's.
            if wiring and (first := await anext(lines, "")) != launcher.UNWIRED:
                raise ToolError(f"{argv[0]} got no network namespace: {first}")
            async with wiring(process.pid) if wiring else contextlib.nullcontext():
                if wiring:
                    process.kill(signal.SIGUSR1)
                async for line in lines:
                    last_lines.append(line)
                    if on_line:
                        on_line(line)
                if code := await process.wait():
                    raise ToolError("\n".join(last_lines) or f"{argv[0]} ended with status {code}")
        finally:
            process.kill(signal.SIGTERM)
            await uninterrupted(process.wait())


def _write_resolver(scratch: Path) -> Path:
    """Write a new file, as an earlier run of the tool may have left a symlink by that name."""
    (path := scratch / "resolv.conf").unlink(missing_ok=True)
    with path.open("x") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(RESOLV_CONF)
    return path


async def _lines(fd: int) -> AsyncIterator[str]:
    """Yield the lines from a pipe that are not blank, cut to a bounded length."""
    loop = asyncio.get_running_loop()
    partial = b""
    while True:
        readable = asyncio.Event()
        loop.add_reader(fd, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(fd)
        chunk = os.read(fd, 1 << 16)
        *lines, partial = (partial + (chunk or b"\n")).split(b"\n")
        partial = partial[:_MAX_LINE_BYTES]
        for line in filter(bytes.strip, lines):
            yield line[:_MAX_LINE_BYTES].decode(errors="replace").strip()
        if not chunk:
            return
