"""An environment is a dev container that has been built: its image, and what a sandbox adds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias, cast

from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.sdk.builds.records import BuildEvent
from pinfold.sdk.commands.results import OutputDroppedError
from pinfold.sdk.devcontainers.scripts import Script
from pinfold.sdk.devcontainers.template import COMMAND_SERVICE, START_SERVICE, Template
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.sdk.storage.images import ImageInfo
from pinfold.sdk.values import present

Show: TypeAlias = Callable[[BuildEvent], object]

COMMAND_TIMEOUT = "1h"
_TAIL_CHARACTERS = 4000
_MOST_HOSTS = 8


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Holds all that it takes to make sandboxes of one dev container."""

    image: ImageInfo
    directory: str
    """Where the project's files go. It is empty in the image."""
    ports: Sequence[int]
    resources: SandboxSettings
    template: Template
    local_env: Mapping[str, str] = field(repr=False)
    """The user's own variables, which are kept out of the image."""

    def settings(self, chosen: SandboxSettings) -> SandboxSettings:
        """Add what it needs to the `chosen` settings, which win. Its previews are private."""
        settings = SandboxSettings(**self.resources)
        settings |= {"private_previews": True} if self.ports else {}
        settings |= cast(SandboxSettings, present(**chosen))
        settings["env"] = {
            **self.template.expand(self.local_env).private,
            **(chosen.get("env") or {}),
        }
        settings["ports"] = sorted({*self.ports, *(chosen.get("ports") or ())})
        return settings

    async def run_create_commands(self, sandbox: AsyncSandbox, show: Show) -> None:
        """Finish a new sandbox that has the project's files."""
        if options := self.template.services(self.local_env).get(COMMAND_SERVICE):
            await sandbox.services.add(COMMAND_SERVICE, **options)
        for each in self.template.create_scripts(self.local_env):
            show(BuildEvent("step", f"Running {each.name}"))
            await _run(sandbox, each, show)

    async def add_start_commands(self, sandbox: AsyncSandbox) -> None:
        """Have the start commands run now, and with each later session."""
        if options := self.template.services(self.local_env).get(START_SERVICE):
            await sandbox.services.add(START_SERVICE, **options)


async def _run(sandbox: AsyncSandbox, script: Script, show: Show) -> None:
    tail = ""
    async with sandbox.stream(script.argv, env=script.env, timeout=COMMAND_TIMEOUT) as output:
        while True:
            with suppress(OutputDroppedError):
                async for chunk in output:
                    show(BuildEvent("output", chunk.text))
                    tail = (tail + chunk.text)[-_TAIL_CHARACTERS:]
                break
        exit_code, reason = await output.command.wait(), output.command.info.exit_reason
    if not exit_code:
        return
    message = f"The dev container's {script.name} failed with {exit_code}."
    message += f" {reason.message}" if reason else ""
    with suppress(PinfoldError):
        if refused := (await sandbox.network.suggest()).domains[:_MOST_HOSTS]:
            message += f" The network policy refused {', '.join(refused)}."
    raise InvalidRequestError(message, code="devcontainer_command_failed", details={"output": tail})
