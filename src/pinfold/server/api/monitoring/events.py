"""These routes stream events, and list what is near its limit."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from pinfold.control.events.feed import Event, Events, Follower
from pinfold.control.events.notices import LimitKind, NearLimit
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, reads
from pinfold.server.routing.answers import Answer, Json, Reason, Shape, encode, without_absent
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import EXTRAS, NDJSON, Routes
from pinfold.server.routing.streaming import Stream

routes = Routes("monitoring")

_KEEP_ALIVE = b"{}\n"
_KEEP_ALIVE_S = 15
_PREFIX = "evt_"
After = Annotated[
    str, fields.matching(rf"0|{_PREFIX}[0-9a-f]{{14}}", "pass an event's id, or 0 for the oldest")
]


class LimitWarning(Shape[NearLimit]):
    """A warning says that something is near its limit. Its `message` names the fix."""

    kind: LimitKind
    project: str | None
    name: str
    quota: str | None
    used: int
    limit: int
    message: str
    since: int


Warnings = Answer("Warnings", warnings=list[LimitWarning])


@routes.add("GET", EXTRAS + "/events", reads(Scope.SANDBOX), streams=NDJSON)
async def stream_events(
    call: Call, after: Annotated[After | None, Query()] = None, follow: bool = True
) -> Response:
    """Stream new events, with `{}` at once and after each 15 seconds of silence.

    `after` starts after that event instead, or with `0` at the oldest. The header `X-Pinfold-After`
    is an id for where the stream starts. `follow=false` gives only what there is now.
    """
    events = call.plane.events
    place = int(after.removeprefix(_PREFIX), 16) if after else None if follow else 0
    follower = events.follow(call.caller, place)
    stream = Stream(
        _records(events, follower, follow=follow),
        NDJSON,
        first=_KEEP_ALIVE if follow else b"",
        on_end=lambda: events.leave(follower),
    )
    # With this, a client that loses the stream before any event can still resume it.
    stream.raw_headers.append((b"x-pinfold-after", _id(follower.place).encode()))
    return stream


@routes.add("GET", EXTRAS + "/warnings", reads(Scope.SANDBOX), Warnings)
async def list_warnings(call: Call) -> Response:
    """List what is near its limit, the fullest first."""
    return Warnings(warnings=LimitWarning.each(call.plane.limits.visible_to(call.caller)))


async def _records(events: Events, follower: Follower, *, follow: bool) -> AsyncGenerator[bytes]:
    end = events.latest
    while follow or follower.place < end:
        if batch := events.take(follower):
            yield b"".join(encode(_event(each)) + b"\n" for each in batch)
            await asyncio.sleep(0)  # A fast reader's sends never wait, and a replay is long.
        elif not follow:
            return
        elif not await follower.wait(_KEEP_ALIVE_S):
            yield _KEEP_ALIVE


def _id(serial: int) -> str:
    return f"{_PREFIX}{serial:014x}"


def _event(event: Event) -> Json:
    notice = event.notice
    return without_absent(
        id=_id(event.serial),
        time=event.time,
        type=notice.type,
        project=notice.project,
        message=notice.message,
        sandbox=notice.sandbox,
        sessionId=notice.session_id,
        drive=notice.drive,
        version=notice.version,
        snapshotId=notice.snapshot_id,
        tokenId=notice.token_id,
        service=notice.service,
        reason=Reason.maybe(notice.reason),
        warning=LimitWarning.maybe(notice.warning),
        requestId=event.request_id,
    )
