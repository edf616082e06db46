"""The server's side of a confined job."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pinfold.host.cancellation import uninterrupted
from pinfold.host.ids import IdRange
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import Process, spawn
from pinfold.model.errors import PinfoldError, error_from_body

_CHUNK_BYTES = 1 << 20
# -S skips site's start-up cost; the path then comes from this process.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; from pinfold.host.confined.helper import main; main()"
)


@dataclass(frozen=True, slots=True)
class Tree:
    """A host directory that a job may see."""

    path: Path
    writable: bool = False


@dataclass(frozen=True, slots=True)
class Job:
    """A call of a module-level function, with JSON keyword arguments and a JSON result.

    The function can import nothing once it runs. A PinfoldError that it raises is raised again
    here. Cancelling the call kills the helper, and leaves whatever it had written.
    """

    function: Callable[..., Any]
    trees: Mapping[str, Tree]
    """By place in the helper: `/` alone, or names such as `/old` and `/new`."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    as_root_of: IdRange | None = None
    """Run as sandbox root, which sees unshifted ids and cannot make devices or `trusted.*`
    attributes. Otherwise it runs as host root, with only the capabilities that files need."""


async def run_job(job: Job, source: AsyncIterable[bytes] | None = None) -> Any:
    """The job's result. It reads `source` as its standard input."""
    ours, theirs = _socket_pair()
    with ours, theirs:
        async with _start(job, stdin=theirs.fileno(), stdout=None) as helper:
            theirs.close()
            if source is not None:
                await _feed(ours, source)
            ours.close()
            return await helper.result()


async def stream_job(job: Job) -> AsyncGenerator[bytes]:
    """The job's standard output. A failure is raised after the last byte."""
    ours, theirs = _socket_pair()
    with ours, theirs:
        async with _start(job, stdin=None, stdout=theirs.fileno()) as helper:
            theirs.close()
            while chunk := await asyncio.get_running_loop().sock_recv(ours, _CHUNK_BYTES):
                yield chunk
            await helper.result()


@dataclass(frozen=True, slots=True)
class _Helper:
    name: str
    process: Process
    answer: int

    async def result(self) -> Any:
        code = await self.process.wait()
        try:
            answer = json.loads(os.pread(self.answer, os.fstat(self.answer).st_size, 0))
        except ValueError:
            raise PinfoldError(f"The helper for {self.name} died with status {code}.") from None
        if "error" in answer:
            raise error_from_body(answer["status"], answer["error"])
        return answer["result"]


@contextlib.asynccontextmanager
async def _start(job: Job, *, stdin: int | None, stdout: int | None) -> AsyncIterator[_Helper]:
    order = {
        "module": job.function.__module__,
        "function": job.function.__name__,
        "arguments": dict(job.arguments),
        "trees": [(place, str(tree.path), tree.writable) for place, tree in job.trees.items()],
        "id_map": job.as_root_of and f"0 {job.as_root_of.base} {IdRange.size}",
        "parent": os.getpid(),
    }
    argv = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, *filter(None, sys.path)]
    with (
        closing_fd(os.memfd_create("order")) as order_fd,
        closing_fd(os.memfd_create("answer")) as answer,
    ):
        os.pwrite(order_fd, json.dumps(order).encode(), 0)
        process = spawn(argv, [stdin, stdout, 2, order_fd, answer], {})
        try:
            yield _Helper(job.function.__name__, process, answer)
        finally:
            process.kill()
            # Even if cancelled again: the caller may go on to remove what the helper writes.
            await uninterrupted(process.wait())


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    for end in (ours, theirs):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK_BYTES)
    return ours, theirs


async def _feed(helper: socket.socket, source: AsyncIterable[bytes]) -> None:
    async for chunk in source:
        try:
            await asyncio.get_running_loop().sock_sendall(helper, chunk)
        except (BrokenPipeError, ConnectionResetError):
            return  # The job stopped reading; its answer says why.
