"""This route reports the machine's capacity and the projects' quotas."""

from starlette.responses import Response

from pinfold.control.capacity.admission import Occupancy
from pinfold.server.routing.access import Scope, reads
from pinfold.server.routing.answers import Answer, Reader, Shape
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import EXTRAS, Routes

routes = Routes("monitoring")


_Pair = tuple[int, int | None]


class Allowance(Shape[_Pair]):
    """An allowance says how much of something is used, and its limit if it has one."""

    read = Reader[_Pair]()
    used: int = read(lambda pair: pair[0])
    limit: int | None = read(lambda pair: pair[1])


class MachineCapacity(Shape[Occupancy]):
    """This says how full the machine is."""

    read = Reader[Occupancy]()
    sessions: Allowance
    memory: Allowance = read(lambda o: Allowance.of((o.load.memory, o.load.memory_limit)))
    processes: Allowance = read(lambda o: Allowance.of((o.load.processes, o.load.process_limit)))
    host_available_bytes: int = read(lambda o: o.load.host_available)
    reserve_bytes: int = read(lambda o: o.load.reserve)
    waiting: int
    """How many creates and resumes wait for room."""
    shortage: str | None
    """Why a new container would have to wait."""


class ProjectQuotas(Shape[None]):
    """This says how much of each of its quotas a project uses."""

    project: str
    sessions: Allowance
    vcpus: Allowance
    memory: Allowance
    sandboxes: Allowance
    drives: Allowance
    storage: Allowance


Capacity = Answer("Capacity", machine=(MachineCapacity, None), projects=list[ProjectQuotas])


@routes.add("GET", EXTRAS + "/capacity", reads(Scope.PROJECT), Capacity)
async def get_capacity(call: Call) -> Response:
    """Report the project's quotas, with sizes in bytes. An operator gets all, and `machine`."""
    quotas, operator = call.plane.admission.quotas, call.caller.operator
    machine, projects = None, []
    for project in sorted({call.project, *(quotas.projects() if operator else ())}):
        allowances = {key: Allowance.of(each) for key, each in quotas.of(project).items()}
        projects.append(ProjectQuotas.of(None, project=project, **allowances))
    if operator:
        now = call.plane.admission.occupancy()
        sessions = Allowance.of((now.sessions, call.plane.settings.limits.sessions))
        machine = MachineCapacity.of(now, sessions=sessions)
    return Capacity(machine=machine, projects=projects)
