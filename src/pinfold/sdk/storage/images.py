"""Makes, describes, moves, shares and removes the images that sandboxes start from."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import IO, Annotated, final

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import KIB, format_size
from pinfold.sdk.builds.build import read_sources, run_build, secrets_body
from pinfold.sdk.builds.records import BuildEvent
from pinfold.sdk.content import rewindable
from pinfold.sdk.network.policy import NetworkPolicy, policy_body
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.storage.archives import Archive, open_archive, receive_archive
from pinfold.sdk.transport.api import Api, Call, Upload
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited
from pinfold.sdk.values import Duration, Size, mebibytes, milliseconds, present, size_in_bytes

_IMAGES = "/pinfold/v1/images"
_PIECE_BYTES = 512 * KIB
_PIECES_PER_REPORT = 64


@dataclass(frozen=True, kw_only=True)
class ImageInfo(Record):
    """Describes an image that sandboxes start from, with the user and directory that they get."""

    name: str
    digest: str
    user: str
    cwd: str
    size: Annotated[int, Wire("sizeBytes")]
    """Its size in bytes."""
    created_at: datetime
    builtin: bool
    outdated: bool = False
    """Whether it is a built-in image of an earlier release, which `pinfold setup` replaces."""
    shared: Annotated[bool, Wire(default=False)] = False
    """Whether an operator has shared it with all projects."""
    default: Annotated[bool, Wire(default=False)] = False
    """Whether the project's sandboxes get it if they ask for no image."""


@dataclass(frozen=True, kw_only=True)
class ImageHealthcheck:
    """This is an image's `HEALTHCHECK`, which Pinfold keeps and does not run. 0 means unstated."""

    test: tuple[str, ...]
    interval: Annotated[timedelta, Wire("intervalMs")]
    timeout: Annotated[timedelta, Wire("timeoutMs")]
    start_period: Annotated[timedelta, Wire("startPeriodMs")]
    retries: int


@dataclass(frozen=True, kw_only=True)
class ImageDetails(ImageInfo):
    """Describes an image with its whole configuration, as a Dockerfile states it."""

    env: Mapping[str, str]
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    labels: Mapping[str, str]
    exposed_ports: tuple[str, ...]
    """Its ports, such as `80/tcp`."""
    volumes: tuple[str, ...]
    stop_signal: str | None
    shell: tuple[str, ...]
    healthcheck: ImageHealthcheck | None
    onbuild: tuple[str, ...]
    author: str | None


@final
class AsyncImages:
    """Manages the project's images. `progress` is called with short status messages."""

    @staticmethod
    async def list(*, client: Client | None = None) -> Sequence[ImageInfo]:
        """List every image that a sandbox can be made from, built-in and shared ones included."""
        answer = await Api.of(client).json(Call("GET", _IMAGES))
        return [parse(ImageInfo, image) for image in answer["images"]]

    @staticmethod
    async def get(name: str | None = None, *, client: Client | None = None) -> ImageDetails:
        """Get the image that a sandbox would get by this name, or by none."""
        answer = await Api.of(client).json(Call("GET", f"{_IMAGES}/show", {"name": name}))
        return parse(ImageDetails, answer["image"])

    @staticmethod
    async def commit(
        sandbox: str,
        name: str,
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        command: Sequence[str] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Make an image of the running or stopped sandbox with the name `sandbox`.

        It has none of the sandbox's CA, secrets, variables or drives. Its settings are those of
        the sandbox's image, except for those given here. `command` replaces `ENTRYPOINT` too.
        """
        if isinstance(command, str):
            raise InvalidRequestError("command: give a list, such as ['sh', '-c', LINE].")
        body = present(sandbox=sandbox, user=user, cwd=cwd, env=env and dict(env))
        body |= {} if command is None else {"command": [*command]}
        call = Call("POST", f"{_IMAGES}/commit", {"name": name}, body, timeout=None)
        answer = await Api.of(client).json(call)
        return parse(ImageInfo, answer["image"])

    @staticmethod
    async def build(
        context: str | os.PathLike[str],
        *,
        name: str,
        dockerfile: str | os.PathLike[str] | None = None,
        dockerfile_text: str | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool = False,
        build_secrets: Mapping[str, str | bytes] | None = None,
        exclude: Callable[[str], bool] | None = None,
        network: NetworkPolicy | None = None,
        secrets: Sequence[Secret] = (),
        engine: str | None = None,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        disk: Size | None = None,
        timeout: Duration | None = None,
        progress: Callable[[BuildEvent], object] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Have the server build a Dockerfile, by default the one in the directory `context`.

        `build_secrets` are for secret mounts, by id. `exclude` gets each relative path of the
        context, and leaves it out by returning True. `timeout` is the whole build's, and the other
        options from `network` on are those of each step's sandbox.

        Raises `BuildError` if a step fails. A call that is cancelled ends the build.
        """
        api = Api.of(client)
        read = partial(read_sources, context, dockerfile, dockerfile_text, exclude)
        options = present(
            buildArgs=build_args and dict(build_args),
            target=target,
            noCache=no_cache,
            buildSecrets=build_secrets and secrets_body(build_secrets),
            networkPolicy=policy_body(network, secrets),
            engine=engine,
            resources=present(
                vcpus=vcpus,
                memory=None if memory is None else mebibytes(memory),
                processes=processes,
                diskBytes=None if disk is None else size_in_bytes(disk),
            ),
            timeout=None if timeout is None else milliseconds(timeout, field="timeout"),
        )
        sources, show = await api.backend.offload(read), progress or (lambda _: None)
        return parse(ImageInfo, await run_build(api, name, sources, options, show))

    @staticmethod
    async def pull(
        reference: str,
        *,
        name: str | None = None,
        username: str | None = None,
        password: str | None = None,
        progress: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Have the server fetch an image from a registry. `name` defaults to the reference."""
        body = present(reference=reference, name=name, username=username, password=password)
        call = Call("POST", f"{_IMAGES}/pull", body=body, timeout=None)
        return parse(ImageInfo, (await Api.of(client).outcome(call, "images", progress))[0])

    @staticmethod
    async def import_archive(
        archive: Archive,
        *,
        name: str,
        progress: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Upload an OCI or Docker archive, as `docker save` writes it.

        The async client calls `progress` from a worker thread.
        """
        api = Api.of(client)
        with await open_archive(api, archive) as file:
            async with rewindable(api.backend, file) as content:
                start = content.tell()
                body = Upload("application/x-tar", lambda: _send(content, start, progress))
                call = Call("POST", f"{_IMAGES}/import", {"name": name}, body, timeout=None)
                return parse(ImageInfo, (await api.json(call))["image"])

    @staticmethod
    async def export(name: str, destination: Archive, *, client: Client | None = None) -> None:
        """Write an image to a path or a binary file as an OCI archive, which Docker reads too."""
        call = Call("GET", f"{_IMAGES}/export", {"name": name}, timeout=None)
        await receive_archive(Api.of(client), call, destination)

    @staticmethod
    async def push(
        name: str,
        reference: str | None = None,
        *,
        username: str | None = None,
        password: str | None = None,
        progress: Callable[[str], object] | None = None,
        client: Client | None = None,
    ) -> str:
        """Have the server send an image to a registry, and return its digest there.

        `reference` must name the registry, and defaults to `name`.
        """
        body = present(reference=reference or name, username=username, password=password)
        call = Call("POST", f"{_IMAGES}/push", {"name": name}, body, timeout=None)
        return str(await Api.of(client).outcome(call, "digest", progress))

    @staticmethod
    async def share(
        name: str,
        *,
        shared_name: str | None = None,
        project: str | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Give all projects an image of `project` as it is now. This needs an operator's token."""
        body = present(sharedName=shared_name, project=project)
        answer = await Api.of(client).json(Call("POST", f"{_IMAGES}/shared", {"name": name}, body))
        return parse(ImageInfo, answer["image"])

    @staticmethod
    async def unshare(name: str, *, client: Client | None = None) -> None:
        """Stop sharing an image. This needs an operator's token."""
        await Api.of(client).json(Call("DELETE", f"{_IMAGES}/shared", {"name": name}))

    @staticmethod
    async def set_default(
        name: str, *, project: str | None = None, client: Client | None = None
    ) -> ImageInfo:
        """Choose the image for sandboxes that ask for none. This needs an operator's token."""
        call = Call("PUT", f"{_IMAGES}/default", {"name": name}, present(project=project))
        return parse(ImageInfo, (await Api.of(client).json(call))["image"])

    @staticmethod
    async def remove(name: str, *, client: Client | None = None) -> None:
        """Remove an image's name. Sandboxes made from it keep working."""
        await Api.of(client).json(Call("DELETE", _IMAGES, {"name": name}))


def _send(
    content: IO[bytes], start: int, progress: Callable[[str], object] | None
) -> Iterator[bytes]:
    total = content.seek(0, os.SEEK_END) - start
    content.seek(start)
    for count, piece in enumerate(iter(lambda: content.read(_PIECE_BYTES), b"")):
        if progress and count % _PIECES_PER_REPORT == 0:
            progress(f"Sent {format_size(count * _PIECE_BYTES)} of {format_size(total)}")
        yield piece
    if progress:
        progress("Unpacking")


@final
class Images:
    """Manages the project's images. `progress` is called with short status messages."""

    list = static(waited(AsyncImages.list))
    get = static(waited(AsyncImages.get))
    commit = static(waited(AsyncImages.commit))
    build = static(waited(AsyncImages.build))
    pull = static(waited(AsyncImages.pull))
    import_archive = static(waited(AsyncImages.import_archive))
    export = static(waited(AsyncImages.export))
    push = static(waited(AsyncImages.push))
    share = static(waited(AsyncImages.share))
    unshare = static(waited(AsyncImages.unshare))
    set_default = static(waited(AsyncImages.set_default))
    remove = static(waited(AsyncImages.remove))
