"""Any process can start, wait for and kill a local command, through its supervisor's record."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from pinfold.model.errors import ConflictError, NotFoundError, UnavailableError
from pinfold.workspace.backends.excerpt import Excerpt, command_result
from pinfold.workspace.backends.local import files, supervisor
from pinfold.workspace.records import CommandResult

_KEPT = 10_000
_ID = re.compile("[0-9a-f]{32}")
_STOP_SECONDS = 30


class LocalCommands:
    """This manages a workspace's commands. A command's token is its id, and names its record."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def has(self, token: str) -> bool:
        return bool(_ID.fullmatch(token)) and (self._directory / token).is_dir()

    async def start(
        self, token: str, argv: list[str], cwd: str, env: Mapping[str, str], timeout: float | None
    ) -> None:
        record, digest = self._directory / token, hashlib.sha256(repr(argv).encode()).hexdigest()
        if not self.has(token):
            await files.at(cwd, lambda directory: os.stat(f"{directory}/."))
            program = {"argv": argv, "cwd": cwd, "env": env, "timeout": timeout}
            await self._launch({"record": str(record), "digest": digest, **program})
        if os.readlink(record / "digest") != digest:
            raise ConflictError("Another command has this key. Use a new one for each.")

    async def _launch(self, request: Mapping[str, object]) -> None:
        launch = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-I", "-S", supervisor.__file__],
            input=json.dumps(request).encode(),
            capture_output=True,
            env={name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}},
            start_new_session=True,
        )
        if launch.returncode:
            cause = launch.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UnavailableError(f"The command could not be started: {cause}")

    async def wait(self, token: str, timeout: float | None, max_output: int) -> CommandResult:
        record = self._record(token)
        await _until(lambda: not _is_running(record), timeout)
        return await asyncio.to_thread(_result, record, max_output)

    async def kill(self, token: str) -> None:
        record = self._record(token)
        _signal(record, supervisor.KILL)
        await _until(lambda: not _is_running(record), _STOP_SECONDS)

    async def interrupt_all(self) -> None:
        signalled = [record for record in self._all() if _signal(record, supervisor.INTERRUPT)]
        await _until(lambda: not any(map(_signal, signalled)), _STOP_SECONDS)

    def prune(self) -> None:
        for record in sorted(self._all(), key=lambda path: path.stat().st_mtime)[:-_KEPT]:
            if not _signal(record):
                shutil.rmtree(record, ignore_errors=True)

    def _all(self) -> list[Path]:
        return [path for path in self._directory.glob("*") if _ID.fullmatch(path.name)]

    def _record(self, token: str) -> Path:
        if not self.has(token):
            raise NotFoundError(f"The workspace has no command {token!r}.")
        return self._directory / token


def _signal(record: Path, message: bytes = b"") -> bool:
    """Write `message` to a supervisor's FIFO, and tell whether the supervisor is alive.

    Unlike a pid, a FIFO is never reused by another process.
    """
    try:
        with open(os.open(record / "control", os.O_WRONLY | os.O_NONBLOCK), "wb") as control:
            control.write(message)
    except OSError:
        return False
    return True


def _is_running(record: Path) -> bool:
    return _signal(record) and not (record / "result").exists()


async def _until(done: Callable[[], bool], timeout: float | None) -> None:
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if timeout is not None and waited >= timeout:
            return
        await asyncio.sleep(min(0.002 + waited / 10, 0.2))


def _result(record: Path, max_output: int) -> CommandResult:
    running = _is_running(record)
    try:
        ending = json.loads((record / "result").read_bytes())
    except (FileNotFoundError, ValueError):
        ending = {"status": "running" if running else "interrupted", "exit_code": None}
    streams = (_read(record, stream, max_output) for stream in supervisor.STREAMS)
    return command_result(record.name, ending["status"], ending["exit_code"], *streams)


def _read(record: Path, stream: str, limit: int) -> Excerpt:
    excerpt, position = Excerpt(limit), 0
    for number in sorted(int(path.suffix[1:]) for path in record.glob(f"{stream}.*")):
        with contextlib.suppress(FileNotFoundError):
            data = (record / f"{stream}.{number}").read_bytes()
            excerpt.skip(number * supervisor.SEGMENT_BYTES - position)
            excerpt.add(data)
            position = number * supervisor.SEGMENT_BYTES + len(data)
    return excerpt
