"""This program owns one kernel, and runs the cells that callers send to its socket, in turn.

It is apart from the kernel so that it can interrupt any code, and say why the kernel died. It
holds the kernel's stdout and stderr as pipes, which also carry what C and child processes print.
It uses only pipes, Unix sockets, eventfds and epoll, so that a checkpoint can save it.
"""

from __future__ import annotations

import asyncio
import codecs
import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

_RUNTIME = Path(__file__).parent
_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_GRACE_SECONDS = 10
_INTERRUPT_SECONDS = 4
_EXIT_SECONDS = 15
_LOOK_SECONDS = 2
_PIPE_BYTES = 2**16
_MAX_PIPE_BYTES = 2**20
_MAX_REQUEST_BYTES = 8 * 2**20
_MAX_TEXT = 25_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ENDED = {"code": "restarted", "message": "The kernel was restarted or stopped on request."}
_DEAF = {"code": "unresponsive", "message": "The code ignored its interrupt, so it was killed."}
_NO_MEMORY = {"code": "out_of_memory", "message": "The kernel ran out of memory, and was killed."}


def _gap(count: int) -> str:
    return f"\n[... {count} characters omitted ...]\n"


def _excerpt(text: str, head: int, tail: int) -> str:
    omitted = len(text) - head - tail
    return text if omitted <= 0 else text[:head] + _gap(omitted) + text[-tail:]


class _Stream:
    """A stream lets its first characters pass at once, and holds its last ones until the end."""

    def __init__(self, head: int, tail: int) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._room, self._tail = head, tail
        self._held: collections.deque[str] = collections.deque()
        self._held_size = self.past_head = 0

    def add(self, data: bytes) -> str:
        text = self._decoder.decode(data, final=not data)
        passed, rest = text[: self._room], text[self._room :]
        self._room -= len(passed)
        if rest:
            self._held.append(rest)
            self._held_size += len(rest)
            self.past_head += len(rest)
            while self._held_size - len(self._held[0]) >= self._tail:
                self._held_size -= len(self._held.popleft())
        return passed

    def finish(self) -> str:
        passed, omitted = self.add(b""), self.past_head - self._tail
        return passed + (_gap(omitted) if omitted > 0 else "") + "".join(self._held)[-self._tail :]


class _Cell:
    """A cell is one caller's code. It sends that caller what comes of it, within its limits."""

    def __init__(self, request: dict[str, Any], caller: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        self.request, self.caller = request, caller
        self.message_id = ""
        self.count: int | None = None
        """Its number, once the kernel has taken it up."""
        self.error: dict[str, str] | None = None
        self.idle: asyncio.Future[None] = loop.create_future()
        self.cut: asyncio.Future[str] = loop.create_future()
        """This is resolved, with the status to report, once the cell should be interrupted."""
        self.ended: asyncio.Future[None] = loop.create_future()
        self._limits = limits = request["limits"]
        self._streams = {n: _Stream(limits["head"], limits["tail"]) for n in ("stdout", "stderr")}
        self._results, self._result_bytes = limits["results"], limits["result_bytes"]
        self._dropped = 0
        self._displays: set[str] = set()
        self._has_spare = True

    def cut_short(self, status: str) -> None:
        if not self.cut.done():
            self.cut.set_result(status)

    def say(self, kind: str, **fields: object) -> None:
        self._send(json.dumps({"type": kind, **fields}))

    def add_output(self, name: str, data: bytes) -> None:
        if text := self._streams[name].add(data):
            self.say(name, text=text)

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """Act on one of the kernel's broadcasts about this cell."""
        if kind == "execute_input":
            self.count = content["execution_count"]
        elif kind == "stream":
            self.add_output(content["name"], content["text"].encode(errors="replace"))
        elif kind in ("execute_result", "display_data", "update_display_data"):
            self._add_result(kind, content)
        elif kind == "error":
            texts = content["ename"], content["evalue"], "\n".join(content["traceback"])
            plain = (_excerpt(_COLOUR.sub("", t), _MAX_TEXT // 2, _MAX_TEXT // 2) for t in texts)
            self.error = {key: next(plain) for key in ("name", "value", "traceback")}
        elif kind == "status" and content["execution_state"] == "idle" and not self.idle.done():
            self.idle.set_result(None)

    def end(self, status: str) -> None:
        for name, stream in self._streams.items():
            if text := stream.finish():
                self.say(name, text=text)
        if self.error:
            self.say("error", **self.error)
        self.say(
            "end", status=status, count=self.count, kernel=_RUNTIME.name, dropped=self._dropped
        )
        self.ended.set_result(None)

    def _add_result(self, kind: str, content: dict[str, Any]) -> None:
        wanted = self._limits["formats"]
        data = {key: each for key, each in content["data"].items() if not wanted or key in wanted}
        for key in ("text/plain", "text/markdown"):
            if isinstance(data.get(key), str):
                data[key] = _excerpt(data[key], self._limits["head"], self._limits["tail"])
        display = content.get("transient", {}).get("display_id")
        line = json.dumps({"type": "result", "kind": kind, "display": display, "data": data})
        is_new = kind != "update_display_data" or display not in self._displays
        if self._results >= is_new and len(line) <= self._result_bytes:
            self._results -= is_new
            self._result_bytes -= len(line)
            self._displays.update(filter(None, [display]))
            self._send(line)
            return
        self._dropped += 1
        if kind == "execute_result" and self._has_spare:
            # The cell's value comes last, when the limits may be spent, and matters most.
            self._has_spare = False
            text = _excerpt(content["data"]["text/plain"], _MAX_TEXT // 2, _MAX_TEXT // 2)
            self.say("value", text=text)

    def _send(self, line: str) -> None:
        # This never waits, so that a slow caller cannot delay a timeout. The limits bound it.
        if not self.caller.is_closing():
            self.caller.write(line.encode() + b"\n")


class _Kernel:
    """This is the kernel's process, with the sockets and pipes that lead to it."""

    def __init__(self, packages: list[str]) -> None:
        loop, key = asyncio.get_running_loop(), os.urandom(32).hex()
        # Jupyter's "ipc" transport is Unix sockets. Any user could connect to a TCP port.
        ports = {f"{name}_port": number for number, name in enumerate(_CHANNELS, 1)}
        connection = {"transport": "ipc", "ip": str(_RUNTIME / "socket"), "key": key, **ports}
        (_RUNTIME / "connection.json").write_text(json.dumps(connection))
        sys.path[1:1] = packages
        zmq, session = import_module("zmq"), import_module("jupyter_client.session")
        self._process = subprocess.Popen(
            [sys.executable, "-u", _RUNTIME / "kernel.py", *packages],
            env={**os.environ, "JPY_PARENT_PID": str(os.getpid())},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.exited = loop.run_in_executor(None, self._process.wait)
        assert self._process.stdout
        assert self._process.stderr
        self.pipes = {"stdout": self._process.stdout, "stderr": self._process.stderr}
        self._session = session.Session(key=key.encode())
        context = import_module("zmq.asyncio").Context()
        context.setsockopt(zmq.RCVHWM, 0)  # At any other mark, messages would be dropped.
        context.setsockopt(zmq.RECONNECT_IVL, 10)
        self._sockets = {}
        for name, kind in (("shell", zmq.DEALER), ("control", zmq.DEALER), ("iopub", zmq.SUB)):
            self._sockets[name] = context.socket(kind)
            self._sockets[name].connect(f"ipc://{connection['ip']}-{ports[f'{name}_port']}")
        self._sockets["iopub"].subscribe(b"")

    async def send(self, channel: str, kind: str, content: object, **metadata: object) -> str:
        message = self._session.msg(kind, content, metadata=metadata)
        await self._sockets[channel].send_multipart(self._session.serialize(message))
        return str(message["msg_id"])

    async def receive(self, channel: str) -> Any:
        frames = await self._sockets[channel].recv_multipart()
        return self._session.deserialize(self._session.feed_identities(frames)[1])

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)


def _oom_kills() -> int:
    """Count what Linux has killed for lack of memory, in this process's cgroups of v1 or v2."""
    total = 0
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            file = {"": "memory.events", "memory": "memory.oom_control"}.get(controller)
            for group in (Path(path), *Path(path).parents) if file else ():
                with contextlib.suppress(OSError):
                    text = Path(f"/sys/fs/cgroup/{controller}/{group}/{file}").read_text()
                    total += sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", text)))
    return total


async def _first(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


class _Keeper:
    """The keeper serves its socket until the kernel has exited."""

    def __init__(self, settings: dict[str, Any], kernel: _Kernel) -> None:
        self._kernel = kernel
        self._untold = settings["lost"]
        """Why the kernel before this one was lost, until a caller has been told."""
        self._chose_python = bool(settings["chosen"]["python"])
        self._cwd = os.getcwd()
        self._cause: dict[str, str] | None = None
        self._waiting: asyncio.Queue[_Cell] = asyncio.Queue()
        self._current: _Cell | None = None
        self._callers: set[asyncio.Task[Any] | None] = set()
        self._has_answered = False
        self._stray_output = b""
        self._oom_kills = _oom_kills()

    async def run(self) -> None:
        loop, kernel = asyncio.get_running_loop(), self._kernel
        for name, pipe in kernel.pipes.items():
            os.set_blocking(pipe.fileno(), False)
            loop.add_reader(pipe, self._read_pipe, name)
        jobs = [loop.create_task(self._listen(channel)) for channel in ("iopub", "shell")]
        await self._await_kernel()
        server = await asyncio.start_unix_server(
            self._serve, str(_RUNTIME / "keeper"), limit=_MAX_REQUEST_BYTES
        )
        for number in (1, 2):  # The end of this output tells the caller that all is ready.
            os.dup2(0, number)
        jobs += [loop.create_task(self._work()), loop.create_task(self._watch())]
        cause = self._explain(await kernel.exited)
        for job in jobs:
            job.cancel()
        kernel.signal(signal.SIGKILL)
        self._drain()
        cells = [self._current, *(self._waiting.get_nowait() for _ in range(self._waiting.qsize()))]
        unended = [cell for cell in cells if cell and not cell.ended.done()]
        is_told = any(not cell.caller.is_closing() for cell in unended)
        with contextlib.suppress(OSError):
            (_RUNTIME / "ended").write_text(json.dumps({"untold": None if is_told else cause}))
        server.close()
        for cell in unended:
            cell.say("lost", **cause)
            cell.end(cell.cut.result() if cause is _DEAF and cell.cut.done() else "died")
        await asyncio.gather(*filter(None, self._callers), return_exceptions=True)

    async def _await_kernel(self) -> None:
        """Ask until a broadcast arrives, since those before the subscription are dropped."""
        while not self._has_answered:
            if self._kernel.exited.done():
                self._drain()
                print(self._stray_output.decode(errors="replace"), flush=True)
                os._exit(1)
            await self._kernel.send("shell", "kernel_info_request", {})
            await asyncio.sleep(0.05)

    def _explain(self, code: int) -> dict[str, str]:
        if self._cause:
            return self._cause
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return _NO_MEMORY
        how = f"exited with {code}" if code >= 0 else f"was killed by signal {-code}"
        return {"code": "died", "message": f"The kernel {how}."}

    async def _watch(self) -> None:
        """Forget old shortages of memory, and end a kernel that no caller can reach any more."""
        while (_RUNTIME / "keeper").exists():
            earlier = _oom_kills()
            await asyncio.sleep(_LOOK_SECONDS)
            self._oom_kills = earlier
        self._kernel.signal(signal.SIGKILL)

    async def _listen(self, channel: str) -> None:
        while True:
            # Code can make the kernel send anything, and the next message must still be read.
            with contextlib.suppress(Exception):
                message = await self._kernel.receive(channel)
                if channel == "iopub" and (parent := message["parent_header"].get("msg_id")):
                    self._has_answered = True
                    if self._current and parent == self._current.message_id:
                        self._current.take(message["msg_type"], message["content"])
            await asyncio.sleep(0)  # A flood never makes `receive` wait.

    def _read_pipe(self, name: str) -> int:
        pipe = self._kernel.pipes[name]
        try:
            data = os.read(pipe.fileno(), _PIPE_BYTES)
        except BlockingIOError:
            return 0
        if not data:
            asyncio.get_running_loop().remove_reader(pipe)
        elif self._current:
            self._current.add_output(name, data)
        else:
            self._stray_output = (self._stray_output + data)[-_PIPE_BYTES:]
        return len(data)

    def _drain(self) -> None:
        for name in self._kernel.pipes:
            left = _MAX_PIPE_BYTES  # A thread may write for ever.
            while left > 0 and (size := self._read_pipe(name)):
                left -= size

    async def _work(self) -> None:
        while True:
            cell = await self._waiting.get()
            if cell.ended.done():
                continue
            self._drain()
            self._current = cell
            if self._untold:
                cell.say("lost", **self._untold)
                self._untold = None
            content = {"code": cell.request["code"], "silent": False}
            content.update(allow_stdin=False, stop_on_error=False)
            variables = {key: cell.request[key] for key in ("env", "inherited")}
            cell.message_id = await self._kernel.send(
                "shell", "execute_request", content, **variables
            )
            await _first(cell.idle, cell.cut)
            was_interrupted = await self._interrupt(cell)
            self._drain()
            self._current = None
            self._point_to_venv(cell)
            cell.end(cell.cut.result() if was_interrupted else "error" if cell.error else "ok")

    async def _interrupt(self, cell: _Cell) -> bool:
        """Interrupt a cell until it ends, or else kill the kernel. Say whether that was needed."""
        began, sent_at = time.monotonic(), None
        while not cell.idle.done():
            now = time.monotonic()
            if now - began > _GRACE_SECONDS:
                self._cause = self._cause or _DEAF
                self._kernel.signal(signal.SIGKILL)
                await asyncio.Future()  # `run` takes over.
            # The kernel ignores the signal until it has taken the cell up.
            if cell.count is not None and (not sent_at or now - sent_at > _INTERRUPT_SECONDS):
                self._kernel.signal(signal.SIGINT)
                sent_at = now
            await _first(cell.idle, timeout=0.05)
        return sent_at is not None

    def _point_to_venv(self, cell: _Cell) -> None:
        if cell.error and cell.error["name"] == "ModuleNotFoundError" and not self._chose_python:
            for venv in (".venv", "venv"):
                if os.path.exists(f"{venv}/bin/python") and sys.prefix == sys.base_prefix:
                    cell.error["traceback"] += f"\n[{venv} is new. Restart the kernel to use it.]"

    async def _serve(self, reader: asyncio.StreamReader, caller: asyncio.StreamWriter) -> None:
        self._callers.add(asyncio.current_task())
        try:
            with contextlib.suppress(ValueError, OSError):
                request = json.loads(await reader.readline())
                if request["action"] == "run":
                    await self._run_cell(_Cell(request, caller), reader)
                else:
                    await self._control(request["action"])
                    busy = self._current is not None
                    answer = {"python": sys.executable, "cwd": self._cwd, "busy": busy}
                    caller.write(json.dumps(answer).encode() + b"\n")
            caller.close()
            with contextlib.suppress(OSError):
                await caller.wait_closed()
        finally:
            self._callers.discard(asyncio.current_task())

    async def _run_cell(self, cell: _Cell, reader: asyncio.StreamReader) -> None:
        def note_hangup(_: object) -> None:
            cell.cut_short("interrupted")
            cell.caller.close()

        if self._kernel.exited.done():
            return
        loop = asyncio.get_running_loop()
        hangup = loop.create_task(reader.read(1))
        hangup.add_done_callback(note_hangup)
        seconds = cell.request["timeout"]
        timer = seconds and loop.call_later(seconds, cell.cut_short, "timed_out")
        self._waiting.put_nowait(cell)
        await _first(cell.ended, cell.cut)
        if cell is not self._current and not cell.ended.done():
            cell.end(cell.cut.result())
        await cell.ended
        if timer:
            timer.cancel()

    async def _control(self, action: str) -> None:
        if action == "interrupt" and (cell := self._current):
            cell.cut_short("interrupted")
            await _first(cell.ended)
        elif action == "stop":
            self._cause = _ENDED
            if not self._current:  # A clean exit flushes the files that the code left open.
                await self._kernel.send("control", "shutdown_request", {"restart": False})
                await _first(self._kernel.exited, timeout=_EXIT_SECONDS)
            self._kernel.signal(signal.SIGKILL)
            await _first(self._kernel.exited)


async def _main() -> None:
    settings = json.loads((_RUNTIME / "settings").read_text())
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    places = [os.path.join(settings["packages"], name) for name in (version, "kernel")]
    suits = sys.version_info >= (3, 11) and os.path.isdir(settings["packages"])
    await _Keeper(settings, _Kernel(places if suits else [])).run()
    os._exit(0)  # ZeroMQ would wait to deliver its last messages.


if __name__ == "__main__":
    asyncio.run(_main())
