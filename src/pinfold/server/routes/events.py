"""The event stream, and what is near its limit."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import Response

from pinfold.control.monitoring.events import Event, Events, Follower
from pinfold.control.monitoring.notices import LimitKind, NearLimit
from pinfold.server import fields
from pinfold.server.call import Call
from pinfold.server.present import Json, answer, described, encode, without_absent
from pinfold.server.routes import EXTRAS, binary_response
from pinfold.server.streaming import NDJSON, Stream

router = APIRouter(tags=["monitoring"])

_KEEP_ALIVE = b"{}\n"
_KEEP_ALIVE_S = 15
_PREFIX = "evt_"
After = Annotated[
    str, fields.matching(rf"0|{_PREFIX}[0-9a-f]{{14}}", "pass an event's id, or 0 for the oldest")
]


class LimitWarning(fields.Body):
    kind: LimitKind
    project: str | None = None
    name: str
    quota: str | None = None
    used: int
    limit: int
    message: str
    since: int


@router.get(EXTRAS + "/events", **binary_response(NDJSON))
async def stream_events(
    call: Call, after: Annotated[After | None, Query()] = None, follow: bool = True
) -> Response:
    events = call.plane.events
    place = int(after.removeprefix(_PREFIX), 16) if after else None if follow else 0
    follower = events.follow(call.caller, place)
    stream = Stream(
        _records(events, follower, follow=follow),
        NDJSON,
        first=_KEEP_ALIVE if follow else b"",
        on_end=lambda: events.leave(follower),
    )
    # So that a client which loses the stream before any event can still resume it.
    stream.raw_headers.append((b"x-pinfold-after", _id(follower.place).encode()))
    return stream


@router.get(EXTRAS + "/warnings", response_model=described("Warnings", warnings=list[LimitWarning]))
async def list_warnings(call: Call) -> Response:
    return answer(warnings=[*map(_warning, call.plane.limits.visible_to(call.caller))])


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
        reason=notice.reason and asdict(notice.reason),
        warning=notice.warning and _warning(notice.warning),
        requestId=event.request_id,
    )


def _warning(warning: NearLimit) -> Json:
    return without_absent(**{name: getattr(warning, name) for name in LimitWarning.model_fields})
