"""Reads a server's events, and its warnings about what is near a limit."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import final

from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB
from pinfold.sdk.records import Reason, Record, parse
from pinfold.sdk.transport.api import Api, Call, connection_lost, read_records
from pinfold.sdk.transport.backends.contract import TransportError
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import iterated, static, waited

_EVENTS = "/pinfold/v1/events"
_SILENCE_SECONDS = 60
"""How long an event stream may stay silent. The server sends four keep-alives in this time."""
_MAX_RECORD_BYTES = MIB


@dataclass(frozen=True, kw_only=True)
class LimitWarning(Record):
    """Warns that a drive, a sandbox, a project or the disk is near its limit."""

    kind: str
    """What is near its limit: `drive`, `sandbox`, `project` or `disk`."""
    project: str | None
    name: str
    quota: str | None
    """Which quota it is, if `kind` is `project`."""
    used: int
    limit: int
    message: str
    since: datetime


@dataclass(frozen=True, kw_only=True)
class Event(Record):
    """An event is something that happened on a server. Fields that do not concern it are None."""

    id: str
    time: datetime
    type: str
    """What happened, such as `session.stopped`. `events.dropped` marks a possible gap."""
    project: str | None
    message: str
    sandbox: str | None
    session_id: str | None
    drive: str | None
    snapshot_id: str | None
    token_id: str | None
    reason: Reason | None
    """Why a session stopped."""
    warning: LimitWarning | None
    service: str | None = None


@final
class AsyncEvents:
    """Reads the events of the token's project or sandbox, or all with an operator's token."""

    @staticmethod
    async def list(*, after: str | None = None, client: Client | None = None) -> Sequence[Event]:
        """List the events that the server still has, or those `after` an id, oldest first."""
        call = Call("GET", _EVENTS, {"follow": False, "after": after})
        return [parse(Event, raw) async for raw in Api.of(client).records(call)]

    @staticmethod
    async def follow(
        *, after: str | None = None, client: Client | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yield new events as they happen, or all `after` an id. "0" starts at the oldest kept.

        The iterator never ends, and reconnects by itself when the connection is lost.
        """
        api = Api.of(client)
        backoff = api.backoff()
        while True:
            call = Call("GET", _EVENTS, {"after": after}, timeout=_SILENCE_SECONDS)
            response = await api.open(call)
            if after in (None, "0"):
                after = response.header("X-Pinfold-After")
            lost = connection_lost(TransportError("the stream ended"))
            try:
                async with aclosing(read_records(response, _MAX_RECORD_BYTES)) as records:
                    async for raw in records:
                        backoff.note_progress()
                        if raw:
                            after = raw["id"]
                            yield parse(Event, raw)
            except UnavailableError as error:
                lost = error
            await backoff.wait_or_raise(lost)

    @staticmethod
    async def warnings(*, client: Client | None = None) -> Sequence[LimitWarning]:
        """List what is near its limit now, the fullest first."""
        answer = await Api.of(client).json(Call("GET", "/pinfold/v1/warnings"))
        return [parse(LimitWarning, raw) for raw in answer["warnings"]]


@final
class Events:
    """Reads the events of the token's project or sandbox, or all with an operator's token."""

    list = static(waited(AsyncEvents.list))
    follow = static(iterated(AsyncEvents.follow))
    warnings = static(waited(AsyncEvents.warnings))
