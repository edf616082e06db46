"""This is the server's side of a confined job: it starts the helper and reads its answer."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Mapping,
)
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
    """A tree is a host directory that a job may see."""

    path: Path
    writable: bool = False


@dataclass(frozen=True, slots=True)
class Job:
    """A job is a call of a module-level function, with JSON keyword arguments and a JSON result.

    The function can import nothing once it runs. A PinfoldError that it raises is raised again in
    the server. Cancelling the call kills the helper, and leaves whatever it had written.
    """

    function: Callable[..., Any]
    trees: Mapping[str, Tree]
    """The trees by their path in the helper: `/` alone, or names such as `/old` and `/new`."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    as_root_of: IdRange | None = None
    """If set, the job runs as this range's sandbox root, which sees unshifted ids and cannot make
    devices or `trusted.*` attributes. If None, it is host root, with only file capabilities."""


async def run_job(job: Job, source: AsyncIterable[bytes] | None = None) -> Any:
    """Run a job with `source` as its standard input, and return its result."""
    async with _start(job, stream_fd=0) as helper:
        if source is not None:
            await _feed(helper.stream, source)
        helper.stream.close()
        return await helper.result()


async def answer_job(job: Job, answer: Callable[[Any], Awaitable[Any]]) -> Any:
    """Run a job, reply with `answer` to each `questions.ask` of its, and return its result."""
    loop = asyncio.get_running_loop()
    async with _start(job, stream_fd=0) as helper:
        question = bytearray()
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # Its result says why.
            while chunk := await loop.sock_recv(helper.stream, _CHUNK_BYTES):
                question += chunk
                if question.endswith(b"\n"):
                    reply = json.dumps(await answer(json.loads(question)))
                    await loop.sock_sendall(helper.stream, reply.encode() + b"\n")
                    question.clear()
        return await helper.result()


async def stream_job(job: Job) -> AsyncGenerator[bytes]:
    """Run a job and yield its standard output. A failure is raised after the last byte."""
    async with _start(job, stream_fd=1) as helper:
        while chunk := await asyncio.get_running_loop().sock_recv(helper.stream, _CHUNK_BYTES):
            yield chunk
        await helper.result()


@dataclass(frozen=True, slots=True)
class _Helper:
    """Holds a running helper process, its socket and the file that it answers in."""

    name: str
    process: Process
    stream: socket.socket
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
async def _start(job: Job, *, stream_fd: int) -> AsyncIterator[_Helper]:
    """Start a helper whose stdin (0) or stdout (1) is a socket that leads to this process."""
    request = {
        "module": job.function.__module__,
        "function": job.function.__name__,
        "arguments": dict(job.arguments),
        "trees": [(place, str(tree.path), tree.writable) for place, tree in job.trees.items()],
        "id_map": job.as_root_of and job.as_root_of.id_map,
        "parent": os.getpid(),
    }
    argv = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOT, *filter(None, sys.path)]
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        closing_fd(os.memfd_create("request")) as request_fd,
        closing_fd(os.memfd_create("answer")) as answer,
    ):
        os.pwrite(request_fd, json.dumps(request).encode(), 0)
        ours.setblocking(False)
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK_BYTES)
        fds = [None, None, 2, request_fd, answer]
        fds[stream_fd] = theirs.fileno()
        process = spawn(argv, fds, {})
        try:
            theirs.close()
            yield _Helper(job.function.__name__, process, ours, answer)
        finally:
            process.kill()
            # Wait even if cancelled again: the caller may go on to remove what the helper writes.
            await uninterrupted(process.wait())


async def _feed(helper: socket.socket, source: AsyncIterable[bytes]) -> None:
    async for chunk in source:
        try:
            await asyncio.get_running_loop().sock_sendall(helper, chunk)
        except (BrokenPipeError, ConnectionResetError):
            return  # The job stopped reading; its answer says why.
