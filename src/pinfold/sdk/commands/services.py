"""Manages the services of a sandbox: the commands that it runs in every session."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Literal, final

from pinfold.model.errors import PinfoldError, UnavailableError
from pinfold.model.services import DEFAULT_WAIT_MS
from pinfold.sdk.commands.launch import command_body
from pinfold.sdk.records import Reason, Record, Wire, parse
from pinfold.sdk.session import SandboxPart
from pinfold.sdk.transport.api import ANSWER_TIMEOUT_SECONDS, Call, connection_lost
from pinfold.sdk.transport.backends.contract import TransportError
from pinfold.sdk.transport.facade import Facade, iterated, method, waited
from pinfold.sdk.values import (
    Duration,
    Json,
    StrPath,
    milliseconds,
    present,
    remote_path,
    segment,
)

_SILENCE_SECONDS = 60
"""How long a followed log may stay silent. The server sends four keep-alives in this time."""


@dataclass(frozen=True, kw_only=True)
class ServiceInfo(Record):
    """Describes a service, and how it is doing."""

    name: str
    status: str
    """Its state: `starting`, `ready`, `restarting`, `finished`, `failed` or `stopped`."""
    argv: Annotated[tuple[str, ...], Wire("", lambda raw: (raw["command"], *raw["args"]))]
    port: int | None
    cwd: str | None
    user: str | None
    """The user that it runs as, unless that is the administrator or root."""
    sudo: bool
    restart: str
    stop_signal: int
    grace: timedelta
    restarts: int
    """How often it has been restarted after an exit in this session."""
    failure: Reason | None
    """Why it last failed, unless it has been ready for 10 seconds since."""
    command_id: str | None
    """The command that is its latest run in the running session."""
    started_at: datetime | None
    exit_code: int | None
    """The exit code of that run, once it has ended."""


@dataclass(frozen=True, kw_only=True)
class ServiceLogEntry(Record):
    """An entry is a piece of a service's log, cut at no particular place."""

    stream: str
    """`stdout`, `stderr`, or `notice` for a sentence of Pinfold's, such as how a run ended."""
    text: Annotated[str, Wire("data")]


@final
class AsyncServices(SandboxPart):
    """`sandbox.services` manages the commands that start with each of its sessions."""

    async def add(
        self,
        name: str,
        argv: Sequence[str] | None = None,
        *,
        shell: bool = False,
        port: int | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        sudo: bool = False,
        restart: Literal["always", "on-failure", "never"] = "always",
        stop_signal: str | int | None = None,
        grace: Duration | None = None,
        replace: bool = False,
        wait: bool = True,
        timeout: Duration | None = None,
    ) -> ServiceInfo:
        """Add a service, start it, and wait until it is ready, which is when `port` listens.

        `argv` is as in `run`, or None for the image's ENTRYPOINT and CMD. `port` gets no preview by
        this. `restart` says after which exits it starts again. It is stopped with `stop_signal`,
        such as "INT", and has `grace` (10 s) to exit. Adding the same service again changes
        nothing, and another of its name needs `replace`.

        If it exits during the wait, the error's code is "service_failed", its last lines are in
        `details["output"]`, and a new service is not kept. After `timeout` (a minute) the code is
        "service_not_ready", and the service stays.
        """
        if argv is None:
            place = None if cwd is None else remote_path(cwd)
            command: Json = present(env=env and dict(env), cwd=place, sudo=sudo)
        else:
            command = command_body(argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=None)
        body = present(
            **command,
            name=name,
            port=port,
            user=user or self._link.user,
            restart=restart,
            stopSignal=None if stop_signal is None else str(stop_signal),
            grace=milliseconds(grace, "grace"),
            replace=replace,
        )
        return await self._start(self._path(), body, wait, timeout)

    async def list(self) -> Sequence[ServiceInfo]:
        """List the services in the order in which they start. This resumes no sandbox."""
        answer = await self._link.api.json(Call("GET", self._path()))
        return [parse(ServiceInfo, raw) for raw in answer["services"]]

    async def get(self, name: str) -> ServiceInfo:
        """Describe one service. This resumes no sandbox."""
        return _info(await self._link.api.json(Call("GET", self._path(name))))

    async def restart(
        self, name: str, *, wait: bool = True, timeout: Duration | None = None
    ) -> ServiceInfo:
        """Stop a service gracefully, start it again, and wait for it as `add` does."""
        return await self._start(f"{self._path(name)}/restart", {}, wait, timeout)

    async def wait_until_ready(self, name: str, *, timeout: Duration | None = None) -> ServiceInfo:
        """Wait for a service as `add` does, such as after a resume. It may fail twice meanwhile."""
        wait_ms = milliseconds(timeout, "timeout")
        query = {"wait": "ready", "timeout": wait_ms}
        with _noting_output():
            call = Call("GET", self._path(name), query, timeout=_silence(wait_ms))
            return _info(await self._link.json(call))

    async def wait(self, name: str) -> ServiceInfo:
        """Wait until a service has finished, failed for good or been stopped."""
        while True:
            info = _info(await self._link.json(Call("GET", self._path(name), {"wait": "ended"})))
            if info.status in ("finished", "failed", "stopped"):
                return info

    async def logs(
        self, name: str, *, follow: bool = False, tail: int | None = None
    ) -> AsyncGenerator[ServiceLogEntry, None]:
        """Yield what a service's kept runs have printed, or the last `tail` lines of that.

        With `follow` it goes on through restarts, sessions and lost connections, until the service
        is removed. This resumes no sandbox.
        """
        api, cursor = self._link.api, None
        backoff = api.backoff()
        while True:
            query = {"follow": follow, "tail": tail, "cursor": cursor}
            call = Call("GET", f"{self._path(name)}/logs", query, timeout=_SILENCE_SECONDS)
            lost = connection_lost(TransportError("the stream ended"))
            try:
                async with aclosing(api.records(call)) as records:
                    async for raw in records:
                        backoff.note_progress()
                        if raw.get("end"):
                            return
                        if raw:
                            cursor = raw["cursor"]
                            yield parse(ServiceLogEntry, raw)
            except UnavailableError as error:
                lost = error
            await backoff.wait_or_raise(lost)

    async def remove(self, name: str) -> None:
        """Stop a service gracefully, and remove it with its log. This resumes no sandbox."""
        await self._link.api.json(Call("DELETE", self._path(name)))

    async def _start(
        self, path: str, body: Json, wait: bool, timeout: Duration | None
    ) -> ServiceInfo:
        wait_ms = milliseconds(timeout, "timeout")
        body = present(**body, wait=wait, timeout=wait_ms)
        with _noting_output():
            call = Call("POST", path, body=body, timeout=_silence(wait_ms))
            return _info(await self._link.json(call))

    def _path(self, name: str | None = None) -> str:
        return f"{self._link.extras_path}/services" + ("" if name is None else f"/{segment(name)}")


@final
class Services(Facade[AsyncServices]):
    """`sandbox.services` manages the commands that start with each of its sessions."""

    add = method(waited(AsyncServices.add))
    list = method(waited(AsyncServices.list))
    get = method(waited(AsyncServices.get))
    restart = method(waited(AsyncServices.restart))
    wait_until_ready = method(waited(AsyncServices.wait_until_ready))
    wait = method(waited(AsyncServices.wait))
    logs = method(iterated(AsyncServices.logs))
    remove = method(waited(AsyncServices.remove))


def _info(answer: Json) -> ServiceInfo:
    return parse(ServiceInfo, answer["service"])


def _silence(wait_ms: int | None) -> float:
    return ANSWER_TIMEOUT_SECONDS + (wait_ms or DEFAULT_WAIT_MS) / 1000


@contextmanager
def _noting_output() -> Iterator[None]:
    """Show a failed service's output in the traceback, escaped since a terminal may show that."""
    try:
        yield
    except PinfoldError as error:
        if output := error.details.get("output"):
            error.add_note(f"Its output ends: {output!r}")
        raise
