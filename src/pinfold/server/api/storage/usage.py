"""These routes report disk use, and remove what has expired."""

from collections import Counter
from typing import Literal

from starlette.responses import Response

from pinfold.control.monitoring import usage
from pinfold.control.sandboxes import retention
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Reader, Shape
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import EXTRAS, Routes

routes = Routes("storage")

MAX_USES = 10_000


class Storage(Shape[usage.Usage]):
    """This describes the storage that holds all volumes. `cost` says what its driver costs."""

    read = Reader[usage.Usage]()
    driver: Literal["btrfs", "directory"] = read(lambda u: u.storage.driver)
    used_bytes: int
    free_bytes: int = read(lambda u: u.room.free_bytes)
    level: Literal["ok", "low", "critical"] = read(lambda u: u.room.level)
    cost: str = read(lambda u: u.storage.cost)


class ProjectUse(Shape[Counter[usage.Kind]]):
    """This totals what one project keeps on disk."""

    read = Reader[Counter[usage.Kind]]()
    project: str
    drives_bytes: int = read(lambda totals: totals["drive"])
    snapshots_bytes: int = read(lambda totals: totals["snapshot"])
    sandboxes_bytes: int = read(lambda totals: totals["sandbox"] + totals["output"])
    images_bytes: int = read(lambda totals: totals["image"])
    build_cache_bytes: int = read(lambda totals: totals["build-cache"])


class Use(Shape[usage.Use]):
    """This is one thing that takes up disk space."""

    read = Reader[usage.Use]()
    kind: usage.Kind
    name: str
    project: str | None = read(lambda use: use.project or None)
    size_bytes: int
    output_bytes: int | None
    """The part of a sandbox's size that is its commands' output."""
    limit_bytes: int | None
    sandbox: str | None
    """The sandbox that made a snapshot, or holds a drive."""
    versions: int | None


class Garbage(Shape[retention.Garbage]):
    """Garbage is something that a collection removed, or would remove."""

    read = Reader[retention.Garbage]()
    kind: Literal["snapshot", "drive", "sandbox", "volume", "image", "build-cache"]
    name: str
    project: str | None
    size_bytes: int
    reason: str = read(lambda garbage: garbage.why)


Usage = Answer("Usage", storage=Storage, projects=list[ProjectUse], items=list[Use])
Collected = Answer("Collected", dry_run=bool, removed=list[Garbage])


class CollectBody(fields.Body):
    """With `dryRun`, a collection only lists what it would remove."""

    dry_run: bool = False
    build_cache: bool = False
    """Remove all of the build cache, and not only what has expired."""


@routes.add("GET", EXTRAS + "/storage", reads(Scope.PROJECT), Usage)
async def storage_usage(call: Call) -> Response:
    """Report free space, totals and the 10,000 largest items. An operator sees every project."""
    found = await call.plane.usage(call.visible_project)
    # The machine's total would tell one project how much the others hold.
    if call.caller.operator:
        used = found.storage.used_bytes + sum(use.output_bytes or 0 for use in found.uses)
    else:
        used = sum(use.size_bytes for use in found.uses)
    return Usage(
        storage=Storage.of(found, used_bytes=used),
        projects=[ProjectUse.of(sums, project=p) for p, sums in found.by_project().items() if p],
        items=Use.each(found.uses[:MAX_USES]),
    )


@routes.add("POST", EXTRAS + "/gc", acts(Scope.PROJECT, "storage.gc"), Collected)
async def collect_garbage(call: Call, body: CollectBody | None = None) -> Response:
    """Remove what has expired: in the caller's project, or for an operator in all of them."""
    body = body or CollectBody()
    removed = await call.plane.retention.collect(
        call.visible_project, dry_run=body.dry_run, build_cache=body.build_cache
    )
    return Collected(dry_run=body.dry_run, removed=Garbage.each(removed))
