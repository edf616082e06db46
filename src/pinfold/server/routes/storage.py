"""Disk use and garbage collection. An operator's token covers every project; others, their own."""

from fastapi import APIRouter
from starlette.responses import Response

from pinfold.control.storage.usage import Use
from pinfold.server import fields, shapes
from pinfold.server.call import Call, CallContext
from pinfold.server.present import Json, answer, described, without_absent
from pinfold.server.routes import EXTRAS

router = APIRouter(tags=["storage"])

MAX_USES = 10_000
Usage = described(
    "Usage", storage=shapes.Storage, projects=list[shapes.ProjectUse], items=list[shapes.Use]
)
Collected = described("Collected", dry_run=bool, removed=list[shapes.Garbage])


class CollectBody(fields.Body):
    dry_run: bool = False


def _scope(call: CallContext) -> str | None:
    return None if call.caller.operator else call.project


@router.get(EXTRAS + "/storage", response_model=Usage)
async def storage_usage(call: Call) -> Response:
    usage = await call.plane.usage(_scope(call))
    report = usage.storage
    # The machine's total would tell one project how much the others hold.
    if call.caller.operator:
        used = report.used_bytes + sum(use.output_bytes or 0 for use in usage.uses)
    else:
        used = sum(use.size_bytes for use in usage.uses)
    storage = {
        "driver": report.driver,
        "usedBytes": used,
        "freeBytes": usage.room.free_bytes,
        "level": usage.room.level,
        "cost": report.cost,
    }
    projects = [
        {
            "project": project,
            "drivesBytes": totals["drive"],
            "snapshotsBytes": totals["snapshot"],
            "sandboxesBytes": totals["sandbox"] + totals["output"],
            "imagesBytes": totals["image"],
        }
        for project, totals in usage.by_project().items()
        if project
    ]
    return answer(storage=storage, projects=projects, items=[*map(_use, usage.uses[:MAX_USES])])


@router.post(EXTRAS + "/gc", response_model=Collected)
async def collect_garbage(call: Call, body: CollectBody | None = None) -> Response:
    dry_run = bool(body and body.dry_run)
    removed = [
        without_absent(
            kind=each.kind,
            name=each.name,
            project=each.project,
            sizeBytes=each.size_bytes,
            reason=each.why,
        )
        for each in await call.plane.retention.collect(_scope(call), dry_run=dry_run)
    ]
    return answer(dryRun=dry_run, removed=removed)


def _use(use: Use) -> Json:
    return without_absent(
        kind=use.kind,
        name=use.name,
        project=use.project or None,
        sizeBytes=use.size_bytes,
        limitBytes=use.limit_bytes,
        sandbox=use.sandbox,
        versions=use.versions,
        outputBytes=use.output_bytes,
    )
