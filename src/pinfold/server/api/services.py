"""These routes manage a sandbox's services, and read their logs."""

import contextlib
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field, model_validator
from starlette.responses import Response

from pinfold.control.services.definitions import ServiceRequest
from pinfold.control.services.logs import Entry, Place
from pinfold.control.services.registry import ServiceState
from pinfold.model import records, services
from pinfold.model.services import (
    DEFAULT_GRACE_MS,
    DEFAULT_WAIT_MS,
    MAX_GRACE_MS,
    MAX_WAIT_MS,
    RestartPolicy,
    ServiceStatus,
)
from pinfold.server.api.commands.output import admit_follower
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads, require_sandbox
from pinfold.server.routing.answers import Answer, Reader, Reason, Shape, encode
from pinfold.server.routing.call import Call, CallContext
from pinfold.server.routing.routes import EXTRAS, NDJSON, Routes
from pinfold.server.routing.streaming import Stream, while_connected

routes = Routes("services")

SERVICES = EXTRAS + "/sandboxes/{name}/services"
SERVICE = SERVICES + "/{service}"
MAX_TAIL_LINES = 10_000
Name = Annotated[
    str,
    fields.matching(
        r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", "use up to 64 letters, digits, - and _, and no - first"
    ),
]
Cursor = Annotated[
    str, fields.matching(r"cmd_[0-9a-f]{29}\.([0-9]{1,18}|end)", "pass an entry's cursor")
]


class ServiceBody(fields.Body):
    """This describes a service. With no `command`, it is the image's ENTRYPOINT and CMD."""

    name: Name
    command: fields.Path | None = None
    args: fields.Arguments | None = None
    port: Annotated[int, fields.between(0, 65535)] | None = None
    """It is ready once this port listens. The port gets no preview by that. With no `command`, it
    defaults to the image's only exposed port, and 0 asks for none."""
    cwd: fields.Text | None = None
    env: fields.Environment | None = None
    sudo: bool = False
    user: fields.Identifier | None = None
    restart: RestartPolicy = "always"
    """After which exits it is started again. With any of them, it starts with each session."""
    stop_signal: Annotated[str, Field(max_length=20)] | None = None
    """The name or number of the signal that stops it: by default `TERM`, or for the image's own
    program its STOPSIGNAL."""
    grace: Annotated[int, fields.between(0, MAX_GRACE_MS)] = DEFAULT_GRACE_MS
    """How many milliseconds it has to exit after that signal."""

    @model_validator(mode="after")
    def _consistent(self) -> "ServiceBody":
        if self.args and self.command is None:
            raise ValueError("args need a command")
        if self.sudo and self.user:
            raise ValueError("set sudo or user, not both")
        return self

    def request(self, only: str | None = None) -> ServiceRequest:
        """Convert the body. `only` is the user whom the caller's token is limited to."""
        service = services.Service(
            name=self.name,
            argv=(self.command, *(self.args or ())) if self.command else (),
            port=self.port or None,
            cwd=self.cwd,
            env=self.env or {},
            user=only or self.user,
            sudo=self.sudo,
            confined=only is not None,
            restart=self.restart,
            grace_ms=self.grace,
        )
        return ServiceRequest(service, self.stop_signal, picks_port=self.port is None)


class WaitBody(fields.Body):
    """This says whether to wait until the service is ready, and for how many milliseconds."""

    wait: bool = True
    timeout: Annotated[int, fields.between(1, MAX_WAIT_MS)] = DEFAULT_WAIT_MS

    @property
    def wait_ms(self) -> int | None:
        return self.timeout if self.wait else None


class AddServiceBody(ServiceBody, WaitBody):
    """This describes a service to add."""

    replace: bool = False
    """Replace a service of this name, which keeps its place in the order and its log."""


class Service(Shape[ServiceState]):
    """A service is a command that runs in every session. Its variables are never shown."""

    read = Reader[ServiceState]()
    name: str = read(lambda s: s.service.name)
    status: ServiceStatus
    command: str = read(lambda s: s.service.argv[0])
    args: tuple[str, ...] = read(lambda s: s.service.argv[1:])
    port: int | None = read(lambda s: s.service.port)
    cwd: str | None = read(lambda s: s.service.cwd)
    user: str | None = read(lambda s: s.service.user)
    sudo: bool = read(lambda s: s.service.sudo)
    restart: RestartPolicy = read(lambda s: s.service.restart)
    stop_signal: int = read(lambda s: s.service.stop_signal)
    grace: int = read(lambda s: s.service.grace_ms)
    restarts: int
    """How often it has been restarted after an exit in this session."""
    failure: Reason | None = read(lambda s: Reason.maybe(s.failure))
    """Why it last failed, unless it has been ready for 10 seconds since."""
    command_id: str | None = read(lambda s: s.run.id if s.run else None)
    """The command that is its latest run in the running session."""
    started_at: int | None = read(lambda s: s.run.started_at if s.run else None)
    exit_code: int | None = read(lambda s: s.run.exit_code if s.run else None)


OneService = Answer("OneService", service=Service)
Services = Answer("Services", services=list[Service])


def _sandbox(call: CallContext, name: str) -> records.Sandbox:
    sandbox = call.plane.sandboxes.get(call.project, name)
    require_sandbox(call.caller, sandbox.id)  # The name may have changed hands since the gate.
    return sandbox


async def _awaited(
    call: CallContext, sandbox: records.Sandbox, work: Callable[[], Awaitable[ServiceState]]
) -> Response:
    """Answer with the outcome of work that waits. The wait ends if the client leaves."""
    call.using(sandbox.session_id)
    on_end = admit_follower(call, sandbox.id)
    try:
        return OneService(service=Service.of(await while_connected(call.request.receive, work())))
    finally:
        on_end()


@routes.add("GET", SERVICES, reads(Scope.USER), Services)
async def list_services(call: Call, name: str) -> Response:
    """List a sandbox's services in the order in which they start, even if it has stopped.

    A token for one user sees and reaches only the services that run as that user.
    """
    found = call.plane.services.states(_sandbox(call, name), call.caller.user)
    return Services(services=Service.each(found))


@routes.add("POST", SERVICES, acts(Scope.USER, "service.add"), OneService)
async def add_service(call: Call, name: str, body: AddServiceBody) -> Response:
    """Add a service to a running sandbox, start it, and wait until it is ready.

    If it exits first, the answer is 400 `service_failed` with its last lines in `error.output`, and
    a new service is not kept. After `timeout` it is 409 `service_not_ready`, and the service stays.
    Adding the same service again changes nothing. Another of its name gets 409 `service_exists`.
    """
    call.require_own_user(body.user, sudo=body.sudo)
    sandbox, request = _sandbox(call, name), body.request(call.caller.user)
    add = partial(
        call.plane.services.add, sandbox, request, replace=body.replace, wait_ms=body.wait_ms
    )
    return await _awaited(call, sandbox, add)


@routes.add("GET", SERVICE, reads(Scope.USER), OneService)
async def get_service(
    call: Call,
    name: str,
    service: str,
    wait: Literal["ready", "ended"] | None = None,
    timeout: Annotated[int, Query(ge=1, le=MAX_WAIT_MS)] = DEFAULT_WAIT_MS,
) -> Response:
    """Get a service.

    `wait=ready` waits as adding it does, but bears two failures. `wait=ended` waits until it has
    finished or failed for good, or `timeout` has passed. Both need the sandbox to be running.
    """
    registry, sandbox, user = call.plane.services, _sandbox(call, name), call.caller.user
    state = registry.get(sandbox, service, user)
    if wait is None:
        return OneService(service=Service.of(state))
    work = partial(registry.wait, sandbox, service, user, for_end=wait == "ended", wait_ms=timeout)
    return await _awaited(call, sandbox, work)


@routes.add("POST", SERVICE + "/restart", acts(Scope.USER, "service.restart"), OneService)
async def restart_service(
    call: Call, name: str, service: str, body: WaitBody | None = None
) -> Response:
    """Stop a service of a running sandbox gracefully, start it again, and wait as adding does."""
    sandbox, wait_ms = _sandbox(call, name), (body or WaitBody()).wait_ms
    call.plane.services.get(sandbox, service, call.caller.user)  # A typo must resume nothing.
    work = partial(call.plane.services.restart, sandbox, service, call.caller.user, wait_ms=wait_ms)
    return await _awaited(call, sandbox, work)


@routes.add("DELETE", SERVICE, acts(Scope.USER, "service.remove"), OneService)
async def remove_service(call: Call, name: str, service: str) -> Response:
    """Stop a service gracefully, and remove it with its log. The sandbox need not be running.

    A token for one user can remove or replace only what such a token added.
    """
    removed = await call.plane.services.remove(_sandbox(call, name), service, call.caller.user)
    return OneService(service=Service.of(removed))


@routes.add("GET", SERVICE + "/logs", reads(Scope.USER), streams=NDJSON)
async def service_logs(
    call: Call,
    name: str,
    service: str,
    follow: bool = False,
    tail: Annotated[int | None, Query(ge=0, le=MAX_TAIL_LINES)] = None,
    cursor: Annotated[Cursor | None, Query()] = None,
) -> Response:
    """Stream what a service's kept runs have printed, even in a stopped sandbox.

    Each line has a `stream` (`stdout`, `stderr` or Pinfold's own `notice`), its `data`, and the
    `cursor` at which to go on. `tail` starts at the last so many lines. `follow=true` goes on
    through restarts and sessions until the service is removed, with `{}` after each 15 quiet
    seconds. The last line is `{"end": true}`.
    """
    logs, sandbox, user = call.plane.service_logs, _sandbox(call, name), call.caller.user
    call.plane.services.get(sandbox, service, user)
    if cursor:
        run_id, _, at = cursor.partition(".")
        place = Place(run_id, math.inf if at == "end" else int(at))
    else:
        place = Place() if tail is None else logs.start_of_tail(sandbox, service, user, tail)

    async def lines() -> AsyncGenerator[bytes]:
        batches = logs.read(sandbox, service, user, place, follow=follow)
        async with contextlib.aclosing(batches):
            async for batch in batches:
                yield b"".join(map(_line, batch)) or b"{}\n"
        yield b'{"end":true}\n'

    return Stream(lines(), NDJSON, on_end=admit_follower(call, sandbox.id))


def _line(entry: Entry) -> bytes:
    run_id, at = entry.next
    cursor = f"{run_id}.{'end' if math.isinf(at) else at}"
    return encode({"stream": entry.stream, "data": entry.text, "cursor": cursor}) + b"\n"
