"""This route reports what running sandboxes use of their processors and memory."""

from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from pinfold.control.monitoring import activity
from pinfold.model import records
from pinfold.server.routing.access import Scope, reads
from pinfold.server.routing.answers import Answer, Reader, Shape
from pinfold.server.routing.call import MAX_PAGE, Call
from pinfold.server.routing.routes import EXTRAS, Routes

routes = Routes("monitoring")


class Sample(Shape[activity.Sample]):
    """A sample is one measurement of a session."""

    time: int
    cpus: float
    """How many processors it kept busy since the sample before."""
    memory_bytes: int
    """The memory that it holds apart from caches. For a microVM, that is its memory on the host."""


class SessionActivity(Shape[records.Session]):
    """This has a running session's latest samples, with the limits to compare them to."""

    read = Reader[records.Session]()
    sandbox: str = read(lambda s: s.sandbox_name)
    session_id: str = read(lambda s: s.id)
    vcpus: int = read(lambda s: s.resources.vcpus)
    memory: int = read(lambda s: s.resources.memory_mib)
    samples: list[Sample]


Activity = Answer("Activity", interval=int, sessions=list[SessionActivity])


@routes.add("GET", EXTRAS + "/activity", reads(Scope.SANDBOX), Activity)
async def get_activity(
    call: Call,
    name: Annotated[list[str], Query(max_length=MAX_PAGE)],
    samples: Annotated[int, Query(ge=1, le=activity.MAX_SAMPLES)] = activity.MAX_SAMPLES,
) -> Response:
    """Get the latest samples of each named sandbox that is running. A restart forgets them."""
    sampler, wanted = call.plane.activity, set(name)
    sessions = [
        SessionActivity.of(session, samples=Sample.each(sampler.samples(session.id)[-samples:]))
        for session in sampler.of(call.project)
        if session.sandbox_name in wanted
    ]
    return Activity(interval=activity.INTERVAL_MS, sessions=sessions)
