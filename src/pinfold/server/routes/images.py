"""Listing, building, pulling, importing and removing images."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from pinfold.control.images import NamedImage
from pinfold.model.errors import InvalidRequestError, error_body
from pinfold.model.images import BUILTIN_IMAGES, Progress
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call
from pinfold.server.failures import as_pinfold_error
from pinfold.server.present import answer, described
from pinfold.server.routes import EXTRAS, TAR, binary_body, binary_response
from pinfold.server.streaming import NDJSON, Stream

router = APIRouter(tags=["images"])

IMAGES = EXTRAS + "/images"
One = described("OneImage", image=shapes.Image)
Many = described("Images", images=list[shapes.Image])


class PullBody(fields.Body):
    reference: fields.ImageName
    name: fields.ImageName | None = None
    username: Annotated[str, Field(max_length=256)] | None = None
    password: Annotated[str, Field(max_length=16384)] | None = None


class BuildBody(fields.Body):
    rebuild: bool = False


@router.get(IMAGES, response_model=Many)
async def list_images(call: Call) -> Response:
    return answer(images=[present.image(i) for i in call.plane.images.visible_to(call.project)])


@router.post(IMAGES + "/build", **binary_response(NDJSON))
async def build_images(call: Call, body: BuildBody | None = None) -> Response:
    rebuild, images = bool(body and body.rebuild), call.plane.images

    async def build(progress: Progress) -> list[NamedImage]:
        return [await images.build(name, progress, rebuild=rebuild) for name in BUILTIN_IMAGES]

    return Stream(_with_progress(build), NDJSON)


@router.post(IMAGES + "/pull", **binary_response(NDJSON))
async def pull_image(call: Call, body: PullBody) -> Response:
    if bool(body.username) != bool(body.password):
        raise InvalidRequestError("username and password: give both, or neither.")
    login = (body.username, body.password) if body.username and body.password else None
    name = body.name or body.reference

    async def pull(progress: Progress) -> list[NamedImage]:
        return [await call.plane.images.pull(call.project, name, body.reference, progress, login)]

    return Stream(_with_progress(pull), NDJSON)


@router.post(IMAGES + "/import", response_model=One, **binary_body(TAR))
async def import_image(call: Call, name: fields.ImageName) -> Response:
    archive = call.upload(call.plane.settings.limits.image)
    image = await call.plane.images.import_archive(call.project, name, archive)
    return answer(image=present.image(image))


@router.delete(IMAGES, response_model=One)
async def remove_image(call: Call, name: fields.ImageName) -> Response:
    return answer(image=present.image(await call.plane.images.remove(call.project, name)))


async def _with_progress(
    work: Callable[[Progress], Coroutine[Any, Any, list[NamedImage]]],
) -> AsyncGenerator[bytes]:
    """The work is cancelled if the client leaves."""
    steps: asyncio.Queue[str | None] = asyncio.Queue()
    task = asyncio.create_task(work(steps.put_nowait))
    task.add_done_callback(lambda _: steps.put_nowait(None))
    try:
        while (step := await steps.get()) is not None:
            yield present.encode({"progress": step}) + b"\n"
    finally:
        task.cancel()
    last: present.Json
    try:
        last = {"images": [present.image(each) for each in task.result()]}
    except Exception as error:
        failure = as_pinfold_error(error)
        last = {"error": {"status": failure.status, **error_body(failure)}}
    yield present.encode(last) + b"\n"
