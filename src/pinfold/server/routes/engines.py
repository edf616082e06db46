"""The engines that a project may use, and setting up the microVM engine."""

from fastapi import APIRouter
from starlette.responses import Response

from pinfold.model.engines import EMULATION_WARNING, Accelerator, EngineName
from pinfold.model.errors import ForbiddenError
from pinfold.model.images import Progress
from pinfold.server import fields
from pinfold.server.call import Call, CallContext
from pinfold.server.present import Json, answer, described, without_absent
from pinfold.server.progress import with_progress
from pinfold.server.routes import EXTRAS, binary_response
from pinfold.server.streaming import NDJSON

router = APIRouter(tags=["engines"])

ENGINES = EXTRAS + "/engines"


class Engine(fields.Body):
    name: EngineName
    default: bool
    ready: bool
    accelerator: Accelerator | None = None
    warning: str | None = None
    versions: dict[str, str] | None = None


class PrepareBody(fields.Body):
    image: fields.ImageName | None = None
    rebuild: bool = False
    probe: bool = False


@router.get(ENGINES, response_model=described("Engines", engines=list[Engine]))
async def list_engines(call: Call) -> Response:
    return answer(engines=_engines(call))


@router.post(ENGINES + "/microvm/prepare", **binary_response(NDJSON))
async def prepare_microvm(call: Call, body: PrepareBody | None = None) -> Response:
    asked = body or PrepareBody()
    if (asked.rebuild or asked.probe) and not call.caller.operator:
        raise ForbiddenError("rebuild and probe need an operator's token.")

    async def prepare(progress: Progress) -> Json:
        await call.plane.engines.prepare_microvm(
            call.project, asked.image, progress, rebuild=asked.rebuild, probe=asked.probe
        )
        return {"engines": _engines(call)}

    return with_progress(prepare)


def _engines(call: CallContext) -> list[Json]:
    choice = call.plane.settings.engine.of(call.project)
    return [
        {"name": name, "default": name == choice.default}
        | (_microvm(call) if name == "microvm" else {"ready": True})
        for name in choice.allowed
    ]


def _microvm(call: CallContext) -> Json:
    if (report := call.plane.engines.microvm_report()) is None:
        return {"ready": False}
    return without_absent(
        ready=not report.why_emulated or call.plane.settings.engine.emulation,
        accelerator=report.accelerator,
        warning=report.why_emulated and f"{EMULATION_WARNING} {report.why_emulated}",
        versions=report.versions,
    )
