"""Makes the sandboxes of `mcp --project` as panes, so that `pane` commands take their work."""

import os
from collections.abc import Mapping
from dataclasses import replace

from pinfold.cli.changes.options import UploadFlags
from pinfold.cli.commands.panes.preparing import Preparation, choices_of
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.output.outcome import UsageError
from pinfold.integrations.mcp.resources import DEFAULT_IDLE
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.units import parse_duration
from pinfold.panes.agents import BUILT_IN
from pinfold.panes.config import LEAST_IDLE
from pinfold.panes.pane import find_pane
from pinfold.panes.provision import PaneRequest
from pinfold.sdk.storage.mounts import Mount
from pinfold.workspace.projects.file import load_project
from pinfold.workspace.transfer import repository_root


class PaneCopies:
    """Is the MCP server's `ProjectCopies`.

    The project file is read once, before the client speaks, so no later edit widens what was agreed
    to. The files are read for each copy.
    """

    def __init__(
        self, directory: str, flags: SandboxFlags, upload: UploadFlags, idle: str | None
    ) -> None:
        if not os.path.isdir(directory):
            raise UsageError(f"--project takes a directory, and {directory!r} is none.")
        project = load_project(repository_root(directory))
        self.idle = idle or project.idle or DEFAULT_IDLE
        lifetime = max(self.idle, LEAST_IDLE, key=parse_duration)
        choices = replace(choices_of(flags, upload), idle=lifetime)
        try:
            self._preparation = Preparation(
                project, [BUILT_IN["shell"]], choices, trust=upload.trust
            )
        except PinfoldError as error:
            if error.code != "confirmation_required":
                raise
            raise PinfoldError(
                "Nothing was started. To agree to that, run this command once in a terminal. "
                "--trust would agree to whatever the file asks for at any later start.",
                code=error.code,
            ) from None
        self.directory = self._preparation.shared.workspace
        self._made: dict[str, str] = {}
        """The id of the pane that was made under each name."""

    def make(self, name: str, mounts: Mapping[str, Mount]) -> None:
        request = PaneRequest(self._preparation.configs[0], name, is_exact=True, mounts=mounts)
        with self._preparation.making(yes=True) as maker:
            [pane] = maker.start([request])
        self._made[name] = pane.require_record().id

    def delete(self, name: str) -> None:
        shared = self._preparation.shared
        try:
            pane = find_pane(shared.state, shared.client, name)
        except NotFoundError:
            return
        if pane.require_record().id == self._made[name]:  # The user may have replaced it.
            pane.require_applied()
            pane.delete()
