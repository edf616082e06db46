"""Gives a pane's agent the developer's API keys or subscription login.

A key stays outside: the gateway adds it to requests, and the sandbox gets a placeholder. A login
must live inside. It is made in a sandbox that gets no upload, and is never taken back out of a
pane, whose agent could swap it for another account's.
"""

import base64
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from pinfold.model.egress.presets import PROVIDERS
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.panes import installs
from pinfold.panes.agents import BEARER_TOKENS, PROVIDER_OF, Agent
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import Json
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects import setup_commands
from pinfold.workspace.projects.file import Project
from pinfold.workspace.projects.store import LocalStore, digest

PLACEHOLDER = "pinfold-adds-the-real-key"


# Each provider's variable for a base URL, and the start of a route that its value usually has.
_BASE_URLS = {"anthropic": ("ANTHROPIC_BASE_URL", ""), "openai": ("OPENAI_BASE_URL", "/v1")}
_URL = re.compile(r"https://(?P<host>[\w.-]+)(:\d{1,5})?(?P<path>(/[\w.~%@:+-]+)*)", re.ASCII)


@dataclass
class BrokeredKeys:
    """Holds API keys as secrets for the gateway, with the variables that the sandbox gets."""

    secrets: list[Secret] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """The placeholders and base URLs that the sandbox gets."""
    hosts: dict[str, str] = field(default_factory=dict)
    """The host to which each variable's key is sent."""


def broker_keys(variables: Sequence[str]) -> BrokeredKeys:
    """Broker each provider's key, from the first of `variables` that is set in this process."""
    brokered, served = BrokeredKeys(), set()
    for variable in variables:
        name, key = PROVIDER_OF[variable], os.environ.get(variable, "").strip()
        if key and name not in served:
            served.add(name)
            _add(brokered, name, variable, key)
    return brokered


def _add(brokered: BrokeredKeys, name: str, variable: str, key: str) -> None:
    if not key.isprintable():
        raise InvalidRequestError(f"{variable} has a line break or a control character.")
    provider = PROVIDERS[name]
    host, base, implied = provider.host, "", ""
    url_variable, usually_implied = _BASE_URLS.get(name, ("", ""))
    if url := os.environ.get(url_variable, "").strip().rstrip("/"):
        if not (parts := _URL.fullmatch(url)):
            raise InvalidRequestError(
                f"{url_variable} must look like https://HOST/PATH, with no login or query: "
                "a key is added only over verified TLS. Change it, or unset it."
            )
        host, base, implied = parts["host"].lower(), parts["path"], usually_implied
        brokered.variables[url_variable] = url
    matches: list[Json] = [
        {
            "method": [method],
            "path": {"regex": f"^{re.escape(base)}(?:{routes.removeprefix(implied)})$"},
        }
        for method, routes in (("POST", provider.post_paths), ("GET", provider.get_paths))
    ]
    header = {provider.header: provider.prefix + key}
    if variable in BEARER_TOKENS:
        header = {"Authorization": f"Bearer {key}"}
    brokered.secrets.append(Secret(host, header, matches))
    # Blank the provider's usual variable, or the server's placeholder would look like a second key.
    brokered.variables |= {provider.variable: "", variable: PLACEHOLDER}
    brokered.hosts[variable] = host


class Login:
    """Stores an agent's subscription login on this machine, for later panes."""

    def __init__(self, state: LocalStore, project: Project, agent: Agent) -> None:
        self._state, self._agent = state, agent
        # Another project may give its own agent the same name.
        self._key = digest(agent.name, str(project.root)) if agent.is_custom else agent.name

    def files(self) -> dict[str, bytes]:
        """Return the login's files by their path below the home directory, or none."""
        stored = self._state.read("logins", self._key) or {"files": {}}
        return {path: base64.b64decode(content) for path, content in stored["files"].items()}

    def forget(self) -> None:
        self._state.remove("logins", self._key)

    def require_supported(self) -> None:
        if not (self._agent.login and self._agent.login_files):
            raise InvalidRequestError(f"The agent {self._agent.name} has no login.")

    @contextmanager
    def login_sandbox(
        self, client: Client, environment: ProjectEnvironment, show: setup_commands.ShowStep
    ) -> Iterator[tuple[Sandbox, list[str]]]:
        """Yield a temporary sandbox to log in at, and the command that logs in."""
        agent = self._agent
        assert agent.login
        with Sandbox.create(
            setup_commands.helper_name("login"),
            image=environment.image,
            mounts=installs.installed(self._state, client, agent, environment, show),
            network=NetworkPolicy(domains=[*agent.login_hosts, *agent.allow]),
            timeout=setup_commands.COMMAND_TIMEOUT,
            persistent=False,
            client=client,
        ) as sandbox:
            yield sandbox, ["sh", "-c", f'{installs.ON_PATH}; exec "$@"', "sh", *agent.login]

    def keep(self, sandbox: Sandbox) -> None:
        """Store the login that the agent has left in the sandbox from `login_sandbox`."""
        home, files = sandbox.run(["sh", "-c", 'printf %s "$HOME"']).stdout_text, {}
        for path in self._agent.login_files:
            with suppress(NotFoundError):
                content = sandbox.files.read_bytes(f"{home}/{path}", max_size="1M")
                files[path] = base64.b64encode(content).decode()
        if not files:
            raise NotFoundError(f"{self._agent.name} left no login to keep. Try again.")
        self._state.write("logins", self._key, {"files": files})
