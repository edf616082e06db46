"""These routes build an image from a Dockerfile, and take the files that the build reads."""

import asyncio
import base64
import contextlib
import itertools
from collections.abc import AsyncGenerator
from typing import Annotated

from fastapi import Query
from pydantic import AfterValidator, Field
from starlette.responses import Response

from pinfold.control.builds.reports import ContextWanted, Report, Reports
from pinfold.control.builds.request import BuildRequest
from pinfold.control.sandboxes.configuration import ConfigChanges
from pinfold.model.build_context import MAX_GROUPS, as_bytes
from pinfold.model.errors import UnavailableError, error_body
from pinfold.model.machine.engines import EngineName
from pinfold.model.units import GIB, KIB, MIB
from pinfold.server.api.network_policy import PolicyBody
from pinfold.server.api.sandboxes.options import ResourcesBody
from pinfold.server.api.storage.images import Image
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts
from pinfold.server.routing.answers import Answer, Json, encode
from pinfold.server.routing.call import Call
from pinfold.server.routing.errors import as_pinfold_error
from pinfold.server.routing.routes import EXTRAS, NDJSON, TAR, Routes
from pinfold.server.routing.streaming import Stream

routes = Routes("builds")

BUILDS = EXTRAS + "/builds"
CONTEXT = BUILDS + "/{build_id}/context"
MAX_SECRETS, MAX_SECRET_BYTES = 64, 500 * KIB
_BODY_BYTES = 8 * MIB
_HEADER_BYTES = 2 * GIB
"""What the headers of a context's tar may add to its files."""
_STAMPS_PER_LINE = 1000
_HEARTBEAT_S = 15
"""A quiet build sends an empty line this often, so that no proxy takes it for dead."""


def _small_base64(text: str) -> str:
    try:
        size = len(base64.b64decode(text, validate=True))
    except ValueError:
        raise ValueError("must be base64") from None
    if size > MAX_SECRET_BYTES:
        raise ValueError(f"may hold {MAX_SECRET_BYTES // KIB} KiB at most")
    return text


_Short = Annotated[fields.Path, Field(max_length=4096)]


class DockerfileBody(fields.Body):
    """This is a Dockerfile with the options of its build."""

    dockerfile: fields.Text
    """The Dockerfile's text."""
    dockerfile_name: _Short = "Dockerfile"
    """What errors call the Dockerfile."""
    context_key: _Short = "default"
    """Your name for the context. The server keeps its copy under this, for the next build."""
    build_args: fields.Environment = Field(default_factory=dict)
    build_secrets: Annotated[
        dict[_Short, Annotated[str, AfterValidator(_small_base64)]], Field(max_length=MAX_SECRETS)
    ] = Field(default_factory=dict)
    """What `RUN --mount=type=secret` shows, by id, in base64."""
    target: _Short | None = None
    """The stage to build, if not the last."""
    no_cache: bool = False
    engine: EngineName | None = None
    resources: ResourcesBody | None = None
    network_policy: PolicyBody | None = None
    timeout_ms: fields.Timeout | None = Field(default=None, alias="timeout")
    """How long the whole build may take. The default is an hour."""

    def request(self, name: str) -> BuildRequest:
        given = {"engine": self.engine, "timeout_ms": self.timeout_ms}
        changes = ConfigChanges(
            {field: value for field, value in given.items() if value},
            self.resources.model_dump(exclude_none=True) if self.resources else {},
            self.network_policy.change() if self.network_policy else None,
        )
        return BuildRequest(
            name=name,
            dockerfile=as_bytes(self.dockerfile),
            dockerfile_name=self.dockerfile_name,
            context_key=self.context_key,
            changes=changes,
            args=self.build_args,
            secrets={key: base64.b64decode(text) for key, text in self.build_secrets.items()},
            target=self.target,
            no_cache=self.no_cache,
        )


Stored = Answer("StoredContext")


@routes.add(
    "POST", BUILDS, acts(Scope.PROJECT, "build.run"), streams=NDJSON, body_limit=_BODY_BYTES
)
async def build_image(call: Call, name: fields.ImageName, body: DockerfileBody) -> Response:
    """Build an image from a Dockerfile. The build ends if you close the connection.

    The answer has lines of `{"kind", "text"}`, where the kind is `step`, `cached`, `output`,
    `status` or `warning`, and then `{"images": [...]}` or `{"error": {...}}`. The error of a step
    has its `line` and, if it ran, its `exitCode`, last `output`, `snapshotId` and `shell` command.

    If a step reads the context, one line is `{"context": {"id", "patterns", "groups"}}`. The build
    then waits for you to PUT the changes. `patterns` match what it may read.
    """
    builds, project, request = call.plane.builds, call.project, body.request(name)
    builds.check(project, request)

    async def lines() -> AsyncGenerator[bytes]:
        reports = Reports()
        try:
            with builds.running(project, request, reports) as task:
                is_over = False
                while not is_over:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_HEARTBEAT_S):
                            await reports.wait()
                    is_over = task.done()
                    yield b"\n".join(encode(_record(each)) for each in reports.take()) + b"\n"
            if task.cancelled():
                raise UnavailableError("The server stopped during the build. Build again.")
            if isinstance(outcome := task.result(), Exception):
                raise outcome
            last: Json = {"images": [Image.of(outcome)]}
        except Exception as error:
            failure = as_pinfold_error(error)
            last = {"error": {"status": failure.status, **error_body(failure)}}
        yield encode(last) + b"\n"

    return Stream(lines(), NDJSON)


def _record(report: Report | ContextWanted) -> Json:
    if isinstance(report, Report):
        return {"kind": report.kind, "text": report.text}
    wanted = {"id": report.build_id, "patterns": report.patterns, "groups": report.groups}
    return {"context": wanted}


@routes.add("GET", CONTEXT, acts(Scope.PROJECT, None), streams=NDJSON)
async def get_context(
    call: Call,
    build_id: str,
    group: Annotated[list[int] | None, Query(max_length=MAX_GROUPS)] = None,
) -> Response:
    """List what the server has of a waiting build's context, in lines of `{"stamps": {...}}`.

    Each path has the stamp that you sent with it. Its group is the CRC-32 of the path, modulo the
    number of `groups`. A group's digest is the first 24 hex digits of the SHA-256 of its paths in
    order, each followed by a NUL, its stamp and a NUL. Ask for the groups that differ from yours.
    """
    groups = call.plane.builds.contexts.stamps(call.project, build_id, group or ())

    async def lines() -> AsyncGenerator[bytes]:
        stamps = itertools.chain.from_iterable(each.items() for each in groups)
        while some := dict(itertools.islice(stamps, _STAMPS_PER_LINE)):
            yield encode({"stamps": some}) + b"\n"
            await asyncio.sleep(0)

    return Stream(lines(), NDJSON)


@routes.add("PUT", CONTEXT, acts(Scope.PROJECT, "build.upload"), Stored, uploads=[TAR])
async def put_context(call: Call, build_id: str) -> Response:
    """Give a waiting build the changes to its context: a tar, or an empty body if there are none.

    The tar has files, directories and symlinks, each after its directory. The PAX record
    `PINFOLD.stamp` gives an entry's stamp, and `PINFOLD.removed` deletes its path instead.
    """
    changes = call.upload(call.plane.settings.limits.upload + _HEADER_BYTES)
    await call.plane.builds.contexts.deliver(call.project, build_id, changes)
    return Stored()
