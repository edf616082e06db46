"""The machine's capacity and the projects' quotas. Only an operator sees more than its own."""

from fastapi import APIRouter
from starlette.responses import Response

from pinfold.server import fields
from pinfold.server.call import Call, CallContext
from pinfold.server.present import Json, answer, described, without_absent
from pinfold.server.routes import EXTRAS

router = APIRouter(tags=["capacity"])


class Allowance(fields.Body):
    used: int
    limit: int | None = None


class MachineCapacity(fields.Body):
    sessions: Allowance
    memory: Allowance
    processes: Allowance
    host_available_bytes: int
    reserve_bytes: int
    waiting: int
    shortage: str | None = None


class ProjectQuotas(fields.Body):
    project: str
    sessions: Allowance
    vcpus: Allowance
    memory: Allowance
    sandboxes: Allowance
    drives: Allowance
    storage: Allowance


Capacity = described("Capacity", machine=(MachineCapacity, None), projects=list[ProjectQuotas])


@router.get(EXTRAS + "/capacity", response_model=Capacity)
async def get_capacity(call: Call) -> Response:
    quotas, operator = call.plane.admission.quotas, call.caller.operator
    projects = [
        {"project": project} | {key: _allowance(*each) for key, each in quotas.of(project).items()}
        for project in sorted({call.project, *(quotas.projects() if operator else ())})
    ]
    return answer(machine=_machine(call) if operator else None, projects=projects)


def _machine(call: CallContext) -> Json:
    now = call.plane.admission.occupancy()
    return without_absent(
        sessions=_allowance(now.sessions, call.plane.settings.limits.sessions),
        memory=_allowance(now.load.memory, now.load.memory_limit),
        processes=_allowance(now.load.processes, now.load.process_limit),
        hostAvailableBytes=now.load.host_available,
        reserveBytes=now.load.reserve,
        waiting=now.waiting,
        shortage=now.shortage,
    )


def _allowance(used: int, limit: int | None) -> Json:
    return without_absent(used=used, limit=limit)
