"""These routes list, build, pull, import and remove images."""

from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from pinfold.control.storage.images import NamedImage
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.images import BUILTIN_IMAGES, Progress
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Json, Reader, Shape
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import EXTRAS, NDJSON, TAR, Routes
from pinfold.server.routing.streaming import with_progress

routes = Routes("images")

IMAGES = EXTRAS + "/images"


class Image(Shape[NamedImage]):
    """An image is the read-only files that a sandbox starts from."""

    read = Reader[NamedImage]()
    name: str
    digest: str = read(lambda named: named.image.digest)
    user: str = read(lambda named: named.image.user)
    cwd: str = read(lambda named: named.image.cwd)
    size_bytes: int = read(lambda named: named.image.size_bytes)
    created_at: int
    builtin: bool
    outdated: bool


OneImage, Images = Answer("OneImage", image=Image), Answer("Images", images=list[Image])


class PullBody(fields.Body):
    """This names an image in a registry. It is kept under `name`, or else under its `reference`."""

    reference: fields.ImageName
    name: fields.ImageName | None = None
    username: Annotated[str, Field(max_length=256)] | None = None
    password: Annotated[str, Field(max_length=16384)] | None = None


class BuildBody(fields.Body):
    """This says whether to build the images that exist already too."""

    rebuild: bool = False


@routes.add("GET", IMAGES, reads(Scope.PROJECT), Images)
async def list_images(call: Call) -> Response:
    """List the built-in images and the project's own."""
    return Images(images=Image.each(call.plane.images.visible_to(call.project)))


@routes.add("POST", IMAGES + "/build", acts(Scope.OPERATOR, "image.build"), streams=NDJSON)
async def build_images(call: Call, body: BuildBody | None = None) -> Response:
    """Build the built-in images that are missing or outdated. It streams as a pull does."""
    rebuild, images = bool(body and body.rebuild), call.plane.images

    async def build(progress: Progress) -> Json:
        built = [await images.build(name, progress, rebuild=rebuild) for name in BUILTIN_IMAGES]
        return {"images": Image.each(built)}

    return with_progress(build)


@routes.add("POST", IMAGES + "/pull", acts(Scope.PROJECT, "image.pull"), streams=NDJSON)
async def pull_image(call: Call, body: PullBody) -> Response:
    """Fetch an image from a registry.

    The answer has any number of `{"progress": TEXT}` lines, and then `{"images": [...]}` or
    `{"error": {"status", "code", "message"}}`.
    """
    if bool(body.username) != bool(body.password):
        raise InvalidRequestError("username and password: give both, or neither.")
    login = (body.username, body.password) if body.username and body.password else None
    name = body.name or body.reference

    async def pull(progress: Progress) -> Json:
        image = await call.plane.images.pull(call.project, name, body.reference, progress, login)
        return {"images": [Image.of(image)]}

    return with_progress(pull)


@routes.add(
    "POST", IMAGES + "/import", acts(Scope.PROJECT, "image.import"), OneImage, uploads=[TAR]
)
async def import_image(call: Call, name: fields.ImageName) -> Response:
    """Make an image from the OCI or Docker archive in the body."""
    archive = call.upload(call.plane.settings.limits.image)
    image = await call.plane.images.import_archive(call.project, name, archive)
    return OneImage(image=Image.of(image))


@routes.add("DELETE", IMAGES, acts(Scope.PROJECT, "image.delete"), OneImage)
async def remove_image(call: Call, name: fields.ImageName) -> Response:
    """Remove an image's name. Sandboxes that were made from it keep working."""
    return OneImage(image=Image.of(await call.plane.images.remove(call.project, name)))
