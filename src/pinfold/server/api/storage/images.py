"""These routes make, describe, move, share and remove images."""

from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from pinfold.control.sandboxes.commit import SettingChanges
from pinfold.control.storage.images import NamedImage
from pinfold.model import tokens
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine import image_config
from pinfold.model.machine.images import BUILTIN_IMAGES, Progress
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Json, Reader, Shape
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import EXTRAS, NDJSON, TAR, Routes
from pinfold.server.routing.streaming import Stream, while_connected, with_progress

routes = Routes("images")

IMAGES = EXTRAS + "/images"
_NS_PER_MS = 1_000_000
_Project = Annotated[str, fields.matching(tokens.PROJECT_PATTERN, tokens.PROJECT_ADVICE)]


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
    shared: bool
    """Whether an operator has shared it with all projects."""
    default: bool
    """Whether the project's sandboxes get it if they ask for no image."""


class Healthcheck(Shape[image_config.Healthcheck]):
    """This is an image's `HEALTHCHECK`, which Pinfold keeps and does not run. 0 means unstated."""

    read = Reader[image_config.Healthcheck]()
    test: list[str]
    interval_ms: int = read(lambda check: check.interval_ns // _NS_PER_MS)
    timeout_ms: int = read(lambda check: check.timeout_ns // _NS_PER_MS)
    start_period_ms: int = read(lambda check: check.start_period_ns // _NS_PER_MS)
    retries: int


class ImageDetails(Image):
    """This is an image with its whole configuration."""

    read = Reader[NamedImage]()
    env: dict[str, str] = read(lambda named: dict(named.image.env))
    entrypoint: list[str] = read(lambda named: [*named.image.config.entrypoint])
    cmd: list[str] = read(lambda named: [*named.image.config.cmd])
    labels: dict[str, str] = read(lambda named: dict(named.image.config.labels))
    exposed_ports: list[str] = read(lambda named: [*named.image.config.exposed_ports])
    volumes: list[str] = read(lambda named: [*named.image.config.volumes])
    stop_signal: str | None = read(lambda named: named.image.config.stop_signal or None)
    shell: list[str] = read(lambda named: [*named.image.config.shell])
    healthcheck: Healthcheck | None = read(
        lambda named: Healthcheck.maybe(named.image.config.healthcheck)
    )
    onbuild: list[str] = read(lambda named: [*named.image.config.onbuild])
    author: str | None = read(lambda named: named.image.config.author or None)


OneImage, Images = Answer("OneImage", image=Image), Answer("Images", images=list[Image])
ShownImage = Answer("ShownImage", image=ImageDetails)


class RegistryBody(fields.Body):
    """This names an image in a registry, with a login that is used for this call alone."""

    reference: fields.ImageName
    username: Annotated[str, Field(max_length=256)] | None = None
    password: Annotated[str, Field(max_length=16384)] | None = None

    def login(self) -> tuple[str, str] | None:
        if bool(self.username) != bool(self.password):
            raise InvalidRequestError("username and password: give both, or neither.")
        return (self.username, self.password) if self.username and self.password else None


class PullBody(RegistryBody):
    """This names an image in a registry. It is kept under `name`, or else under its `reference`."""

    name: fields.ImageName | None = None


class CommitBody(fields.Body):
    """This names the sandbox to commit. Settings that are left out stay as in its image."""

    sandbox: fields.Identifier
    user: Annotated[fields.Path, Field(max_length=255)] | None = None
    cwd: Annotated[fields.Path, fields.matching(r"/.{0,1023}", "give an absolute path")] | None = (
        None
    )
    env: fields.Environment | None = None
    """Variables to add to the image. The sandbox's own are never taken over."""
    command: fields.Arguments | None = None
    """The image's new `CMD`. It then has no `ENTRYPOINT`."""


class ShareBody(fields.Body):
    """This names the image's project, by default the token's, and the name that all get."""

    project: _Project | None = None
    shared_name: fields.ImageName | None = None


class DefaultBody(fields.Body):
    """This names the project, which is by default the token's."""

    project: _Project | None = None


class BuildBody(fields.Body):
    """This says whether to build the images that exist already too."""

    rebuild: bool = False


@routes.add("GET", IMAGES, reads(Scope.PROJECT), Images)
async def list_images(call: Call) -> Response:
    """List the built-in images, the shared ones and the project's own."""
    return Images(images=Image.each(call.plane.images.visible_to(call.project)))


@routes.add("GET", IMAGES + "/show", reads(Scope.PROJECT), ShownImage)
async def show_image(call: Call, name: fields.ImageName | None = None) -> Response:
    """Get an image with its configuration. Without a name, that is the project's default."""
    return ShownImage(image=ImageDetails.of(call.plane.images.find(call.project, name)))


@routes.add("POST", IMAGES + "/build", acts(Scope.OPERATOR, "image.build"), streams=NDJSON)
async def build_images(call: Call, body: BuildBody | None = None) -> Response:
    """Build the built-in images that are missing or outdated. It streams as a pull does."""
    rebuild, images = bool(body and body.rebuild), call.plane.images

    async def build(progress: Progress) -> Json:
        built = [await images.build(name, progress, rebuild=rebuild) for name in BUILTIN_IMAGES]
        await call.plane.ssh.prepare(progress, renew=rebuild)
        return {"images": Image.each(built)}

    return with_progress(build)


@routes.add("POST", IMAGES + "/pull", acts(Scope.PROJECT, "image.pull"), streams=NDJSON)
async def pull_image(call: Call, body: PullBody) -> Response:
    """Fetch an image from a registry.

    The answer has any number of `{"progress": TEXT}` lines, and then `{"images": [...]}` or
    `{"error": {"status", "code", "message"}}`.
    """
    reference, name, login = body.reference, body.name or body.reference, body.login()

    async def pull(progress: Progress) -> Json:
        wiring = await call.plane.registries.wiring_for(call.caller, reference)
        image = await call.plane.images.pull(call.project, name, reference, progress, login, wiring)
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


@routes.add("POST", IMAGES + "/commit", acts(Scope.PROJECT, "image.commit"), OneImage)
async def commit_image(call: Call, name: fields.ImageName, body: CommitBody) -> Response:
    """Make an image of a running or stopped sandbox, without its CA, variables or drives."""
    changes = SettingChanges(body.user, body.cwd, body.env or {}, body.command)
    work = call.plane.committer.commit(call.project, body.sandbox, name, changes)
    return OneImage(image=Image.of(await while_connected(call.request.receive, work)))


@routes.add("GET", IMAGES + "/export", reads(Scope.PROJECT, "image.export"), streams=TAR)
async def export_image(call: Call, name: fields.ImageName) -> Response:
    """Get an image as an OCI archive, which `docker load` reads too."""
    return await Stream.once_started(call.plane.archives.export_image(call.project, name), TAR)


@routes.add("POST", IMAGES + "/push", acts(Scope.PROJECT, "image.push"), streams=NDJSON)
async def push_image(call: Call, name: fields.ImageName, body: RegistryBody) -> Response:
    """Send an image to a registry. It streams as a pull does, and ends with `{"digest": ...}`."""
    login, send = body.login(), call.plane.archives.push_image

    async def push(progress: Progress) -> Json:
        wiring = await call.plane.registries.wiring_for(call.caller, body.reference)
        return {"digest": await send(call.project, name, body.reference, progress, login, wiring)}

    return with_progress(push)


@routes.add("POST", IMAGES + "/shared", acts(Scope.OPERATOR, "image.share"), OneImage)
async def share_image(call: Call, name: fields.ImageName, body: ShareBody) -> Response:
    """Give every project an image as it is now, in place of any that was shared under the name."""
    project, shared_name = body.project or call.project, body.shared_name or name
    return OneImage(image=Image.of(await call.plane.images.share(project, name, shared_name)))


@routes.add("DELETE", IMAGES + "/shared", acts(Scope.OPERATOR, "image.unshare"), OneImage)
async def unshare_image(call: Call, name: fields.ImageName) -> Response:
    """Stop sharing an image. Sandboxes that were made from it keep working."""
    return OneImage(image=Image.of(await call.plane.images.unshare(name)))


@routes.add("PUT", IMAGES + "/default", acts(Scope.OPERATOR, "image.set_default"), OneImage)
async def set_default_image(call: Call, name: fields.ImageName, body: DefaultBody) -> Response:
    """Choose the image that a project's sandboxes get if they ask for none."""
    image = await call.plane.images.set_default(body.project or call.project, name)
    return OneImage(image=Image.of(image))


@routes.add("DELETE", IMAGES, acts(Scope.PROJECT, "image.delete"), OneImage)
async def remove_image(call: Call, name: fields.ImageName) -> Response:
    """Remove an image's name. Sandboxes that were made from it keep working."""
    return OneImage(image=Image.of(await call.plane.images.remove(call.project, name)))
