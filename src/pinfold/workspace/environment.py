"""Gives a sandbox a project's own environment: the image of its Dockerfile or its dev container."""

import os
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.sdk.builds.records import BuildEvent
from pinfold.sdk.devcontainers.building import build_environment
from pinfold.sdk.devcontainers.definition import Definition
from pinfold.sdk.devcontainers.environment import Environment
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.options import SandboxBase, SandboxSettings
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import blocking_api
from pinfold.sdk.values import Json
from pinfold.workspace.transfer import Plan
from pinfold.workspace.transfer.safety.paths import directories_of

USUAL_DIRECTORY = "/workspace"

_INSPECT = """
for tool in git tar; do command -v $tool >/dev/null || echo "lacks $tool"; done
[ -d "$HOME" ] && [ -w "$HOME" ] || echo 'lacks home'
command -v npm >/dev/null && echo "npm $(node -v)"
cat /etc/os-release 2>/dev/null
"""
_REMEDIES = {
    "git": "git (as with `RUN apt-get update && apt-get install -y git`, or `RUN apk add git`)",
    "tar": "tar",
    "home": "a home directory that its user can write (as with `RUN useradd -m NAME`)",
}


def definition_of_dockerfile(project_file: Path, dockerfile: str) -> Definition:
    """Describe a plain Dockerfile as a dev container, whose context is the whole project."""
    properties = {"build.dockerfile": dockerfile, "workspaceFolder": USUAL_DIRECTORY}
    return Definition(project_file.parent, project_file, properties, {}, reads_labels=False)


def directory_of(definition: Definition | None) -> str:
    """Return where the project's files go in its sandboxes."""
    return definition.folders(os.environ)[0] if definition else USUAL_DIRECTORY


def is_sent_by(plan: Plan) -> Callable[[str], bool]:
    """Return a function that tells whether a path is one of the plan's files or directories."""
    return {*plan.files, *directories_of(plan.files)}.__contains__


@dataclass(frozen=True)
class ProjectEnvironment:
    """Says what a project's sandboxes start from. With only an `image`, its steps do nothing."""

    image: str | None
    engine: str | None = None
    """What isolates every sandbox that runs the project's code."""
    snapshot: str | None = None
    """The user's snapshot to start from, which lies on `image`."""
    platform: str = ""
    """What a built image says of its distribution and its Node. Programs installed on one such
    image work on any other."""
    lacks_npm: bool = False
    _built: Environment | None = None

    @classmethod
    def build(
        cls,
        definition: Definition,
        plan: Plan,
        *,
        client: Client,
        network: NetworkPolicy,
        secrets: Sequence[Secret] = (),
        engine: str | None = None,
        show: Callable[[BuildEvent], object],
    ) -> "ProjectEnvironment":
        """Build the image, or find it unchanged. The user has agreed to what `definition` asks.

        The build sees only the files of `plan`, so `COPY . .` gets nothing that was held back.
        """
        building = build_environment(
            definition,
            name=f"project-{definition.id}",
            local_env=os.environ,
            show=show,
            client=cast(Client, blocking_api(client)),
            is_sent=is_sent_by(plan),
            network=network,
            secrets=secrets,
            engine=engine,
        )
        built = finish(building)
        platform = _inspect(client, built.image.name, engine, definition)
        return cls(built.image.name, engine, None, platform, not platform.startswith("npm "), built)

    @property
    def base(self) -> SandboxBase:
        """The options that make a sandbox of it."""
        image = None if self.snapshot else self.image
        return SandboxBase(image=image, snapshot=self.snapshot, engine=self.engine)

    @property
    def directory(self) -> str:
        return self._built.directory if self._built else USUAL_DIRECTORY

    def settings(self, chosen: SandboxSettings) -> SandboxSettings:
        """Add the environment's variables, ports and size to the `chosen` settings, which win."""
        return self._built.settings(chosen) if self._built else chosen

    @property
    def template(self) -> Json | None:
        """What gives a restored sandbox its variables and services again: see `References`."""
        return asdict(self._built.template) if self._built else None

    def make_room(self, sandbox: Sandbox) -> None:
        """Empty `directory` of the working directory, which each session makes if it lies there."""
        cwd = self._built.image.cwd if self._built else ""
        if cwd.startswith(f"{self.directory}/"):
            outermost = posixpath.relpath(cwd, self.directory).partition("/")[0]
            with suppress(NotFoundError):
                sandbox.files.remove(f"{self.directory}/{outermost}", recursive=True, sudo=True)

    def run_create_commands(self, sandbox: Sandbox, show: Callable[[BuildEvent], object]) -> None:
        if self._built:
            finish(self._built.run_create_commands(sandbox._inner, show))

    def add_start_commands(self, sandbox: Sandbox) -> None:
        if self._built:
            finish(self._built.add_start_commands(sandbox._inner))


def _inspect(client: Client, image: str, engine: str | None, definition: Definition) -> str:
    """Describe an image's platform, or raise with all that it lacks for uploads and agents."""
    with Sandbox.create(
        image=image,
        engine=engine,
        network=NetworkPolicy.deny_all(),
        persistent=False,
        client=client,
    ) as sandbox:
        said = sandbox.run(["/bin/sh", "-c", _INSPECT], timeout="1m", max_output="64K").stdout_text
    if lacking := [text for name, text in _REMEDIES.items() if f"lacks {name}\n" in said]:
        raise InvalidRequestError(
            f"The image of {definition.file} needs {', and '.join(lacking)}. Add that in its "
            "Dockerfile.",
            code="sandbox_tool_missing",
        )
    return said
