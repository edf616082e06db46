"""Gives a pane's agent the developer's subscription, without giving it the login.

The agent logs in at a sandbox that gets no upload, and the server keeps the result. A pane gets a
stand-in file and a rule for the gateway. No login is ever taken out of a pane, whose agent could
swap it for another account's. An agent that Pinfold does not know logs in inside each pane.
"""

import base64
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold.model.egress.presets import PROVIDERS
from pinfold.model.egress.subscriptions import ISSUER_AT, log_in_again
from pinfold.model.errors import NotFoundError, PinfoldError, TooLargeError
from pinfold.panes import installs
from pinfold.panes.agents import BUILT_IN, PROVIDER_OF, Agent
from pinfold.panes.credentials import PLACEHOLDER
from pinfold.panes.login_files import LOGIN_FILES, Document, parsed
from pinfold.panes.pane import list_panes
from pinfold.sdk.network.policy import NetworkPolicy, combined
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.network.subscriptions import SubscriptionInfo, Subscriptions
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.client import Client
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects import setup_commands
from pinfold.workspace.projects.store import LocalStore, digest

_MACHINE = "this.machine"


class SharedLogin:
    """Manages the login of a built-in agent, which the server keeps for this machine's panes.

    The release kept the agent's own file on this machine, as `files`, and copied it into panes.
    Such a login moves to the server at its first use. `copied` then has a hash of its refresh
    token, by which the copies are recognised.
    """

    def __init__(self, state: LocalStore, client: Client, agent: Agent) -> None:
        self._state, self._client, self._agent = state, client, agent
        self._file, (self._path,) = LOGIN_FILES[agent.name], agent.login_files
        self._name = f"{agent.name}.{_machine_id(state)}"

    def find(self) -> SubscriptionInfo | None:
        self._move_to_server()
        return self._on_server()

    @contextmanager
    def login_sandbox(self, show: setup_commands.ShowStep) -> Iterator[tuple[Sandbox, list[str]]]:
        """Yield a temporary sandbox to log in at, and the command that logs in."""
        agent, client = self._agent, self._client
        assert agent.login
        with Sandbox.create(
            setup_commands.helper_name("login"),
            mounts=installs.installed(self._state, client, agent, ProjectEnvironment(None), show),
            network=NetworkPolicy(domains=agent.login_hosts),
            env=dict(agent.configure({}, "/").env),
            timeout=setup_commands.COMMAND_TIMEOUT,
            persistent=False,
            client=client,
        ) as sandbox:
            yield sandbox, ["sh", "-c", f'{installs.ON_PATH}; exec "$@"', "sh", *agent.login]

    def keep(self, sandbox: Sandbox) -> None:
        """Give the server the login that the agent has left in the sandbox of `login_sandbox`."""
        if (login := self._file.login_in(_read(sandbox, self._path_in(sandbox)))) is None:
            raise NotFoundError(f"{self._agent.name} left no subscription to keep. Try again.")
        Subscriptions.save(self._name, login, client=self._client)
        self._move_to_server()

    def forget(self) -> None:
        with suppress(NotFoundError):
            Subscriptions.delete(self._name, client=self._client)
        self._state.remove("logins", self._agent.name)

    def bring_up_to_date(self, sandbox: Sandbox) -> None:
        """Before an agent starts, renew its stand-in, or put one in place of a copied login."""
        rules = sandbox.info.raw.get("networkPolicy", {}).get("injectionRules", ())
        is_brokered = any(rule.get("subscription") == self._name for rule in rules)
        if not (is_brokered or self._stored()) or (subscription := self.find()) is None:
            return
        document = _read(sandbox, path := self._path_in(sandbox))
        login = self._file.login_in(document)
        if login and digest(login.refresh_token) == self._stored().get("copied"):
            sandbox.network.set(combined(merge=True), secrets=[subscription.secret()])
        elif not is_brokered or (login and login.refresh_token != PLACEHOLDER):
            return  # The pane has no claim to this login, or has one of its own.
        if (wanted := document | self._file.stand_in(subscription.account)) != document:
            sandbox.files.write(path, json.dumps(wanted), mode=0o600)

    def _on_server(self) -> SubscriptionInfo | None:
        with suppress(NotFoundError):
            return Subscriptions.get(self._name, client=self._client)
        return None

    def _move_to_server(self) -> None:
        with self._state.lock("login", self._agent.name):
            encoded = self._stored().get("files", {}).get(self._path, "")
            document = parsed(base64.b64decode(encoded))
            if (login := self._file.login_in(document)) is None:
                return
            # What the server has is newer, as after a move that was cut short.
            if not self._on_server():
                Subscriptions.save(self._name, login, client=self._client)
            rest = {key: document[key] for key in document.keys() - self._file.stand_in({}).keys()}
            files = {self._path: base64.b64encode(json.dumps(rest).encode()).decode()}
            moved = {"files": files if rest else {}, "copied": digest(login.refresh_token)}
            self._state.write("logins", self._agent.name, moved)
        # A running agent would later spend its copy, which may end the login for all.
        for pane in list_panes(self._state, self._client):
            with suppress(PinfoldError):
                if pane.agent == self._agent.name and pane.sandbox.info.status == "running":
                    self.bring_up_to_date(pane.sandbox)

    def _stored(self) -> Document:
        return self._state.read("logins", self._agent.name) or {}

    def _path_in(self, sandbox: Sandbox) -> str:
        home = sandbox.run(["sh", "-c", 'printf %s "$HOME"'], cwd="/").stdout_text
        return f"{home}/{self._path}"


class PaneLogin:
    """Works out what the new panes of one agent need, if it has no key. Call `look_up` first."""

    def __init__(self, state: LocalStore, root: Path, agent: Agent, *, has_key: bool) -> None:
        self._state, self._agent, self._has_key = state, agent, has_key
        self._key = stored_key(agent, root)
        self._subscription: SubscriptionInfo | None = None

    def look_up(self, client: Client) -> None:
        if not self._has_key and self._agent.name in LOGIN_FILES:
            self._subscription = SharedLogin(self._state, client, self._agent).find()

    @property
    def is_per_pane(self) -> bool:
        agent = self._agent
        return bool(agent.is_custom and agent.login and agent.login_files and not self._has_key)

    @property
    def secrets(self) -> list[Secret]:
        return [self._subscription.secret()] if self._subscription else []

    @property
    def hosts(self) -> list[str]:
        """The hosts at which a pane with neither a key nor a subscription can log in by itself."""
        if self._has_key or self._subscription:
            return []
        providers = (PROVIDERS[PROVIDER_OF[each]] for each in self._agent.keys)
        return [*self._agent.login_hosts, *(each.host for each in providers)]

    def notices(self) -> Iterator[str]:
        name, keys, subscription = self._agent.name, self._agent.keys, self._subscription
        if subscription and subscription.has_ended:
            yield f"The login of {name} has expired or was revoked. {log_in_again(name)}"
        elif subscription:
            yield f"{name} uses your subscription. The login stays outside the sandbox."
        elif self.is_per_pane:
            yield f"{name} logs in inside each pane, where any code can read that login."
        elif keys and not self._has_key:
            login = f", or run `pinfold pane login {name}`" if name in LOGIN_FILES else ""
            yield f"{name} has no key. For later panes, set {' or '.join(keys)}{login}."

    def home_files(self) -> dict[str, bytes]:
        """Return one pane's files, by their path below the home directory."""
        files = {} if self._has_key else self._take_stored_files()
        if self._subscription:
            (path,) = self._agent.login_files
            stand_in = LOGIN_FILES[self._agent.name].stand_in(self._subscription.account)
            files[path] = json.dumps(parsed(files.get(path, b"")) | stand_in).encode()
        return files

    def _take_stored_files(self) -> dict[str, bytes]:
        """Take what the release stored and the server cannot refresh. Only one pane may have it."""
        with self._state.lock("login", self._key):
            stored = self._state.read("logins", self._key) or {}
            if files := stored.get("files", {}):
                self._state.write("logins", self._key, stored | {"files": {}})
        return {path: base64.b64decode(content) for path, content in files.items()}


def stored_key(agent: Agent, root: Path) -> str:
    """Name an agent's record. Another project may give its own agent the same name."""
    return digest(agent.name, str(root)) if agent.is_custom else agent.name


def bring_up_to_date(state: LocalStore, client: Client, agent: str, sandbox: Sandbox) -> None:
    if agent in LOGIN_FILES:
        SharedLogin(state, client, BUILT_IN[agent]).bring_up_to_date(sandbox)


def failure_notice(agent: str, sandbox: Sandbox) -> str | None:
    """Say if the login is why an agent may have exited. Codex does not, if it was starting."""
    if agent not in LOGIN_FILES:
        return None
    with suppress(PinfoldError):
        log, advice = sandbox.network.log(), log_in_again(agent)
        details = [each.detail for each in log if each.host in ISSUER_AT and each.detail]
        if details and advice in details[-1]:
            return f"The login of {agent} no longer works. {advice}"
    return None


def _machine_id(state: LocalStore) -> str:
    """Return a random id, which keeps apart the logins of people who share a project."""
    with state.lock("login", _MACHINE):
        if (stored := state.read("logins", _MACHINE)) is None:
            state.write("logins", _MACHINE, stored := {"id": os.urandom(8).hex()})
    return str(stored["id"])


def _read(sandbox: Sandbox, path: str) -> Document:
    with suppress(NotFoundError, TooLargeError):
        return parsed(sandbox.files.read_bytes(path, max_size="1M"))
    return {}
