"""Listing, building, pulling, importing and removing images."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from pinfold.control.storage.images import NamedImage
from pinfold.model.errors import InvalidRequestError
from pinfold.model.images import BUILTIN_IMAGES, Progress
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call
from pinfold.server.present import answer, described
from pinfold.server.progress import with_progress
from pinfold.server.routes import EXTRAS, TAR, binary_body, binary_response
from pinfold.server.streaming import NDJSON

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

    async def build(progress: Progress) -> present.Json:
        return _listed(
            [await images.build(name, progress, rebuild=rebuild) for name in BUILTIN_IMAGES]
        )

    return with_progress(build)


@router.post(IMAGES + "/pull", **binary_response(NDJSON))
async def pull_image(call: Call, body: PullBody) -> Response:
    if bool(body.username) != bool(body.password):
        raise InvalidRequestError("username and password: give both, or neither.")
    login = (body.username, body.password) if body.username and body.password else None
    name = body.name or body.reference

    async def pull(progress: Progress) -> present.Json:
        return _listed(
            [await call.plane.images.pull(call.project, name, body.reference, progress, login)]
        )

    return with_progress(pull)


@router.post(IMAGES + "/import", response_model=One, **binary_body(TAR))
async def import_image(call: Call, name: fields.ImageName) -> Response:
    archive = call.upload(call.plane.settings.limits.image)
    image = await call.plane.images.import_archive(call.project, name, archive)
    return answer(image=present.image(image))


@router.delete(IMAGES, response_model=One)
async def remove_image(call: Call, name: fields.ImageName) -> Response:
    return answer(image=present.image(await call.plane.images.remove(call.project, name)))


def _listed(images: list[NamedImage]) -> present.Json:
    return {"images": [present.image(each) for each in images]}
