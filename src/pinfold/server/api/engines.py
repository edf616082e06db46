"""These routes list the engines that a project may use, and set them up."""

from typing import Literal

from starlette.responses import Response

from pinfold.model.errors import ForbiddenError
from pinfold.model.machine.engines import Accelerator, EngineName, MicrovmReport, Renewal
from pinfold.model.machine.images import Progress
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Json, Reader, Shape
from pinfold.server.routing.call import Call, CallContext
from pinfold.server.routing.routes import EXTRAS, NDJSON, Routes
from pinfold.server.routing.streaming import with_progress

routes = Routes("engines")

ENGINES = EXTRAS + "/engines"


class Engine(Shape[MicrovmReport | None]):
    """An engine runs sandboxes. Only the microVM engine has the optional fields."""

    read = Reader[MicrovmReport | None]()
    name: EngineName
    default: bool
    ready: bool
    pausing: Literal["off", "unprepared", "prepared"]
    """Whether its sandboxes may be pausable, and if so whether what that needs is installed."""
    accelerator: Accelerator | None = read(lambda r: r.accelerator if r else None)
    warning: str | None = read(lambda r: r.warning if r else None)
    kvm_risk: str | None = read(lambda r: r.kvm_risk if r else None)
    versions: dict[str, str] | None = read(lambda r: r.versions if r else None)


Engines = Answer("Engines", engines=list[Engine])


class PrepareBody(fields.Body):
    """This names the image to prepare. `rebuild` and `probe` need an operator's token.

    Where the engine has a `kvmRisk`, `probe` tries KVM only with `acceptRisk`.
    """

    image: fields.ImageName | None = None
    rebuild: bool = False
    probe: bool = False
    accept_risk: bool = False


@routes.add("GET", ENGINES, reads(Scope.PROJECT), Engines)
async def list_engines(call: Call) -> Response:
    """List the engines that the project may use."""
    return Engines(engines=_engines(call))


@routes.add(
    "POST", ENGINES + "/microvm/prepare", acts(Scope.PROJECT, "engine.prepare"), streams=NDJSON
)
async def prepare_microvm(call: Call, body: PrepareBody | None = None) -> Response:
    """Set up the microVM engine. It streams as an image's pull does, and ends with `engines`."""
    asked = body or PrepareBody()
    if (asked.rebuild or asked.probe) and not call.caller.operator:
        raise ForbiddenError("rebuild and probe need an operator's token.")

    async def prepare(progress: Progress) -> Json:
        renewal = Renewal(asked.rebuild, asked.probe, asked.accept_risk)
        await call.plane.engines.prepare_microvm(call.project, asked.image, progress, renewal)
        return {"engines": _engines(call)}

    return with_progress(prepare)


@routes.add(
    "POST", ENGINES + "/container/prepare", acts(Scope.PROJECT, "engine.prepare"), streams=NDJSON
)
async def prepare_pausing(call: Call) -> Response:
    """Fetch CRIU if need be, and prove that it can save and restore a container on this machine.

    It streams as an image's pull does, and ends with `engines`.
    """

    async def prepare(progress: Progress) -> Json:
        await call.plane.engines.prove_pausing(call.project, progress)
        return {"engines": _engines(call)}

    return with_progress(prepare)


def _engines(call: CallContext) -> list[Engine]:
    settings, engines = call.plane.settings.engine, []
    choice = settings.of(call.project)
    for name in choice.allowed:
        report, ready = None, True
        if name == "microvm":
            report = call.plane.engines.microvm_report()
            ready = report.accelerator in (("kvm", "emulation") if settings.emulation else ("kvm",))
        is_prepared = ready if name == "microvm" else call.plane.engines.has_criu
        pausing = "off" if not choice.pausing else "prepared" if is_prepared else "unprepared"
        is_default = name == choice.default
        engines.append(
            Engine.of(report, name=name, default=is_default, ready=ready, pausing=pausing)
        )
    return engines
