"""Builds a dev container's image, in two builds.

The first is the file's own. That image's label may add to the file, so only then can the second
set the user, the variables and the workspace's folder.
"""

import dataclasses
import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB, parse_size
from pinfold.sdk.builds.records import BuildError, BuildEvent
from pinfold.sdk.devcontainers.definition import Definition
from pinfold.sdk.devcontainers.environment import Environment, Show
from pinfold.sdk.devcontainers.properties import sort_properties
from pinfold.sdk.devcontainers.substitution import Scope, local_variables
from pinfold.sdk.devcontainers.template import Template
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.sdk.storage.images import AsyncImages, ImageDetails, ImageInfo
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import Json

_Build: TypeAlias = Callable[..., Awaitable[ImageInfo]]

_LABEL = "devcontainer.metadata"
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@+-]*", re.ASCII)
# Docker's mount would hide whatever the image has in the workspace's folder.
_MAKE_FOLDER = (
    'rm -rf "$PINFOLD_TOP" && mkdir -p "$PINFOLD_TOP" "$PINFOLD_FOLDER" && '
    'chown -R "$PINFOLD_USER" "$PINFOLD_TOP" && { [ -d /var/tmp ] || mkdir -pm 1777 /var/tmp; }'
)


async def build_environment(
    definition: Definition,
    *,
    name: str,
    local_env: Mapping[str, str] | None,
    show: Show,
    client: Client | None,
    build_args: Mapping[str, str] | None = None,
    target: str | None = None,
    is_sent: Callable[[str], bool] = lambda path: True,
    **options: Any,
) -> Environment:
    """Build the image `name`, from the cache if nothing has changed.

    `is_sent` picks the context's files by their path in the project. `build_args` and `target`
    win over the file's. They and `options` are as in `Images.build`.
    """
    if local_env is None and (asked := definition.local_variables):
        raise InvalidRequestError(
            f"{definition.file} asks for your variables {', '.join(asked)}. Give those that it may "
            "have in local_env, which may be empty.",
            code="confirmation_required",
        )
    for ignored, why in definition.ignored.items():
        show(BuildEvent("warning", f"Going on without {ignored}: {why}."))
    # An image's label could otherwise read variables that the user never saw asked for.
    lent = {k: v for k, v in (local_env or {}).items() if k in definition.local_variables}
    scope = definition.scope(lent)
    build: _Build = partial(AsyncImages.build, client=client, **options)
    base_name = name + ("-" if ":" in name.rpartition("/")[2] else ":") + "devcontainer-base"
    if target:
        properties = {**definition.properties, "build.target": target}
        definition = dataclasses.replace(definition, properties=properties)
    first = partial(build, name=base_name, progress=show)
    await _build_base(definition, scope, first, build_args or {}, is_sent)
    base = await AsyncImages.get(base_name, client=client)
    if base.onbuild:
        raise definition.error("its image has ONBUILD instructions, which are not supported here.")

    layers = [*_from_label(base, lent, show)] if definition.reads_labels else []
    layers.append(definition.properties)
    last = {key: value for layer in layers for key, value in layer.items()}
    template = Template.of(layers, scope, base.env)
    scope, public, _ = template.expand(lent)
    container_user = scope.text(last.get("containerUser") or base.user)
    user = scope.text(last.get("remoteUser") or container_user)
    top, folder = definition.folders(lent)
    text, args = _finishing_dockerfile(base_name, user, top, folder, public)
    show(BuildEvent("status", f"Setting the user {user} and the folder {folder}"))
    try:
        image = await build(definition.root, name=name, dockerfile_text=text, build_args=args)
    except BuildError as error:  # Its line and its step are not the user's own.
        cause = error.output.strip().rpartition("\n")[2] or error.summary
        raise definition.error(
            f"the folder {top} could not be made for the user {user}: {cause!r}. The image needs "
            "that user and /bin/sh. Add them in a Dockerfile, or change remoteUser."
        ) from None

    runs_command = last.get("overrideCommand") is False and (base.entrypoint or base.cmd)
    command_user = None if container_user == user else container_user.partition(":")[0]
    command = {"user": command_user, "cwd": base.cwd} if runs_command else None
    return Environment(
        image=image,
        directory=top,
        ports=sorted({port for layer in layers for port in layer.get("forwardPorts", ())}),
        resources=_resources(last),
        template=dataclasses.replace(template, command=command),
        local_env=lent,
    )


async def _build_base(
    definition: Definition,
    scope: Scope,
    build: _Build,
    build_args: Mapping[str, str],
    is_sent: Callable[[str], bool],
) -> None:
    given = definition.properties
    if "build.dockerfile" not in given:
        if not _REFERENCE.fullmatch(reference := scope.text(given["image"])):
            raise definition.error("image must be an image's name, such as debian:13.")
        await build(definition.root, dockerfile_text=f"FROM {reference}\n", exclude=lambda _: True)
        return
    dockerfile = definition.inside("the Dockerfile", scope.text(given["build.dockerfile"]))
    definition.inside("the Dockerfile's ignore file", f"{dockerfile}.dockerignore")
    if not dockerfile.is_file():
        raise definition.error(f"there is no Dockerfile {dockerfile}.")
    context = definition.inside("the context", scope.text(given.get("build.context", ".")))
    within, args = context.relative_to(definition.root), given.get("build.args", {})
    await build(
        context,
        dockerfile=dockerfile,
        build_args={k: scope.text(v) for k, v in args.items() if v is not None} | {**build_args},
        target=scope.text(given.get("build.target", "")) or None,
        exclude=lambda path: not is_sent((within / path).as_posix()),
    )


def _from_label(image: ImageDetails, lent: Mapping[str, str], show: Show) -> Iterator[Json]:
    """Yield the properties that an image brings. The user cannot edit those, so none is refused."""
    try:
        found = json.loads(image.labels.get(_LABEL, "[]"))
        entries = [
            sort_properties(each) for each in (found if isinstance(found, list) else [found])
        ]
    except (ValueError, RecursionError, AttributeError, InvalidRequestError):
        show(BuildEvent("warning", f"Going on without the image's label {_LABEL}: it is invalid."))
        return
    for used, unsupported in entries:
        for name in local_variables(used) - lent.keys():
            unsupported[f"${{localEnv:{name}}}"] = "only the file can ask for your variables"
        for name, why in unsupported.items():
            show(BuildEvent("warning", f"Going on without the image's {name}: {why}."))
        yield used


def _finishing_dockerfile(
    base: str, user: str, top: str, folder: str, env: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """Return a Dockerfile and its arguments. Values go as arguments, so that none is parsed."""
    args = {"PINFOLD_USER": user, "PINFOLD_TOP": top, "PINFOLD_FOLDER": folder}
    lines = [f"FROM {base}", f"ARG {' '.join(args)}", "USER 0:0"]
    lines.append(f"RUN --network=none {json.dumps(['/bin/sh', '-c', _MAKE_FOLDER])}")
    lines += ["WORKDIR $PINFOLD_FOLDER", "USER $PINFOLD_USER"]
    for number, (name, value) in enumerate(env.items()):
        args[f"PINFOLD_{number}"] = value
        lines += [f"ARG PINFOLD_{number}", f'ENV {name}="$PINFOLD_{number}"']
    return "\n".join(lines) + "\n", args


def _resources(given: Json) -> SandboxSettings:
    def size(name: str) -> int | None:
        text = given.get(f"hostRequirements.{name}")
        return -(-parse_size(str(text)) // MIB) * MIB if text else None

    cpus = given.get("hostRequirements.cpus")
    return SandboxSettings(vcpus=cpus, memory=size("memory"), disk=size("storage"))
