"""Subscription logins, which must live inside the sandbox.

One is made in a sandbox that never sees a repository. It is never taken back out of a pane, whose
agent could swap it for another account's.
"""

import base64
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.panes import installs, setup_commands
from pinfold.panes.agents import Agent
from pinfold.panes.project import Project
from pinfold.panes.state import State, digest
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.transport.client import Client


class Login:
    def __init__(self, state: State, project: Project, agent: Agent) -> None:
        self._state, self._agent = state, agent
        self._image = project.image if agent.is_custom else None
        # Another project may give its own agent the same name.
        self._key = digest(agent.name, str(project.root)) if agent.is_custom else agent.name

    def files(self) -> dict[str, bytes]:
        """By path below the home directory. Empty if there is no login."""
        stored = self._state.read("logins", self._key) or {"files": {}}
        return {path: base64.b64decode(content) for path, content in stored["files"].items()}

    def forget(self) -> None:
        self._state.remove("logins", self._key)

    @contextmanager
    def booth(self, client: Client, say: setup_commands.Say) -> Iterator[tuple[Sandbox, list[str]]]:
        """A sandbox to log in at, and the command for that."""
        agent = self._agent
        if not (agent.login and agent.login_files):
            raise InvalidRequestError(f"The agent {agent.name} has no login.")
        with Sandbox.create(
            setup_commands.helper_name("login"),
            image=self._image,
            mounts=installs.installed(self._state, client, agent, self._image, say),
            network=NetworkPolicy(domains=[*agent.login_hosts, *agent.allow]),
            timeout=setup_commands.ERRAND_TIMEOUT,
            persistent=False,
            client=client,
        ) as sandbox:
            yield sandbox, ["sh", "-c", f'{installs.ON_PATH}; exec "$@"', "sh", *agent.login]

    def keep(self, booth: Sandbox) -> None:
        home, files = booth.run(["sh", "-c", 'printf %s "$HOME"']).stdout_text, {}
        for path in self._agent.login_files:
            with suppress(NotFoundError):
                content = booth.files.read_bytes(f"{home}/{path}", max_size="1M")
                files[path] = base64.b64encode(content).decode()
        if not files:
            raise NotFoundError(f"{self._agent.name} left no login to keep. Try again.")
        self._state.write("logins", self._key, {"files": files})
