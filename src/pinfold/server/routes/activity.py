"""What running sandboxes use of their processors and memory."""

from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import Response

from pinfold.control.monitoring.activity import INTERVAL_MS, MAX_SAMPLES
from pinfold.server import fields
from pinfold.server.call import MAX_PAGE, Call
from pinfold.server.present import answer, described
from pinfold.server.routes import EXTRAS

router = APIRouter(tags=["activity"])


class Sample(fields.Body):
    time: int
    cpus: float
    memory_bytes: int


class SessionActivity(fields.Body):
    sandbox: str
    session_id: str
    vcpus: int
    memory: int
    samples: list[Sample]


Activity = described("Activity", interval=int, sessions=list[SessionActivity])


@router.get(EXTRAS + "/activity", response_model=Activity)
async def get_activity(
    call: Call,
    name: Annotated[list[str], Query(max_length=MAX_PAGE)],
    samples: Annotated[int, Query(ge=1, le=MAX_SAMPLES)] = MAX_SAMPLES,
) -> Response:
    """The latest samples of each named sandbox that is running."""
    activity, wanted = call.plane.activity, set(name)
    sessions = [
        {
            "sandbox": session.sandbox_name,
            "sessionId": session.id,
            "vcpus": session.resources.vcpus,
            "memory": session.resources.memory_mib,
            "samples": [
                {"time": each.time, "cpus": each.cpus, "memoryBytes": each.memory_bytes}
                for each in activity.samples(session.id)[-samples:]
            ],
        }
        for session in activity.of(call.project)
        if session.sandbox_name in wanted
    ]
    return answer(interval=INTERVAL_MS, sessions=sessions)
