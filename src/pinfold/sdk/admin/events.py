"""What happens on a server, and what is near its limit."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import final

from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB
from pinfold.sdk.records import Reason, Record, parse
from pinfold.sdk.transport.api import Api, Call, connection_lost, not_pinfold, read_body
from pinfold.sdk.transport.backends.contract import LinkError, Response
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import iterated, static, waited
from pinfold.sdk.values import Json

_EVENTS = "/pinfold/v1/events"
_SILENCE_SECONDS = 60
"""Four of the server's keep-alives."""
_MAX_RECORD_BYTES = MIB


@dataclass(frozen=True, kw_only=True)
class LimitWarning(Record):
    kind: str
    """`drive`, `sandbox`, `project` or `disk`."""
    project: str | None
    name: str
    quota: str | None
    """Which of a project's."""
    used: int
    limit: int
    message: str
    since: datetime


@dataclass(frozen=True, kw_only=True)
class Event(Record):
    id: str
    time: datetime
    type: str
    """Such as `session.stopped`. `events.dropped` stands where some may be missing."""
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


@final
class AsyncEvents:
    """An operator's token covers every project here, and any other its project or sandbox."""

    @staticmethod
    async def list(*, after: str | None = None, client: Client | None = None) -> Sequence[Event]:
        """The events that the server still has, or those `after` an id. Oldest first."""
        call = Call("GET", _EVENTS, {"follow": False, "after": after})
        return [parse(Event, raw) async for raw in Api.of(client).records(call)]

    @staticmethod
    async def follow(
        *, after: str | None = None, client: Client | None = None
    ) -> AsyncGenerator[Event, None]:
        """Events as they happen, from the first read or from `after` an id. "0" is the oldest.

        It never ends, and resumes by itself when the connection is lost.
        """
        api = Api.of(client)
        patience = api.patience()
        while True:
            call = Call("GET", _EVENTS, {"after": after}, timeout=_SILENCE_SECONDS)
            response = await api.open(call)
            if after in (None, "0"):
                after = response.header("X-Pinfold-After")
            lost = connection_lost(LinkError("the stream ended"))
            try:
                async with aclosing(_records(response)) as records:
                    async for raw in records:
                        patience.note_progress()
                        if raw:
                            after = raw["id"]
                            yield parse(Event, raw)
            except UnavailableError as error:
                lost = error
            await patience.wait_or_raise(lost)

    @staticmethod
    async def warnings(*, client: Client | None = None) -> Sequence[LimitWarning]:
        """What is near its limit now, the fullest first."""
        answer = await Api.of(client).json(Call("GET", "/pinfold/v1/warnings"))
        return [parse(LimitWarning, raw) for raw in answer["warnings"]]


async def _records(response: Response) -> AsyncGenerator[Json, None]:
    partial = b""
    async with aclosing(read_body(response)) as chunks:
        async for chunk in chunks:
            *lines, partial = (partial + chunk).split(b"\n")
            if len(partial) > _MAX_RECORD_BYTES:
                raise not_pinfold()
            try:
                records = [json.loads(line) for line in lines]
            except ValueError:
                raise not_pinfold() from None
            for record in records:
                yield record


@final
class Events:
    """An operator's token covers every project here, and any other its project or sandbox."""

    list = static(waited(AsyncEvents.list))
    follow = static(iterated(AsyncEvents.follow))
    warnings = static(waited(AsyncEvents.warnings))
