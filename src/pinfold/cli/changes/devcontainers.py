"""Uses the dev container that a command line names, and asks before it gets any variable."""

import os
from typing import Any, cast

from pinfold.cli.changes.projects import obtain_consent
from pinfold.cli.options.devcontainer import DevContainerFlags
from pinfold.cli.options.network import split_lists
from pinfold.cli.output.build_screen import BuildScreen
from pinfold.cli.output.failed_output import showing_failed_output
from pinfold.sdk.devcontainers.building import build_environment
from pinfold.sdk.devcontainers.definition import Definition, read_definition
from pinfold.sdk.devcontainers.environment import Show
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.images import ImageInfo
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import blocking_api
from pinfold.workspace.devcontainers import DevContainers
from pinfold.workspace.projects.file import Project, load_project


def trusted_definition(flags: DevContainerFlags) -> Definition:
    """Read a dev container, and have the user agree to the variables that it asks for."""
    file = flags.devcontainer_file and os.path.abspath(flags.devcontainer_file)
    ignore = split_lists(flags.ignore or [])
    found = read_definition(flags.devcontainer or ".", file, ignore, "add --ignore {joined}")
    asking = Project(root=found.root, pass_env=found.local_variables)
    obtain_consent(asking, trust=flags.trust, file=found.file)
    return found


def build_image_of(
    definition: Definition, *, progress: Show | None, client: Client, **options: Any
) -> ImageInfo:
    """Build a trusted dev container's image, with the options of `Images.build`."""
    api, show = cast(Client, blocking_api(client)), progress or (lambda _: None)
    building = build_environment(definition, local_env=os.environ, show=show, client=api, **options)
    return finish(building).image


def create_sandbox_of(
    definition: Definition, flags: DevContainerFlags, name: str | None, **options: Any
) -> Sandbox:
    """Make a sandbox of a trusted dev container, and show its steps and their output."""
    screen, exclude = BuildScreen(), load_project(definition.root).exclude
    with showing_failed_output(unless_shown=True):
        try:
            return DevContainers.create_sandbox(
                definition.root,
                name,
                file=definition.file,
                ignore=[*definition.ignored],
                local_env={k: v for k, v in os.environ.items() if k in definition.local_variables},
                exclude=[*exclude, *(flags.exclude or ())],
                include=flags.include or (),
                progress=screen.show,
                **options,
            )
        finally:
            screen.end_line()
