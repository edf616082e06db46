"""Installs each version of an agent once, on a drive that panes mount read-only."""

from contextlib import suppress

from pinfold.model.egress.presets import REGISTRIES
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.panes import setup_commands
from pinfold.panes.agents import PREFIX, Agent
from pinfold.panes.state import PaneStore, digest
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.drives import Drive
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client

ON_PATH = f'export PATH="{PREFIX}/bin:$PATH"'


def drive_name(agent: Agent, image: str | None) -> str:
    """Name the drive by a hash of the install's inputs, so no project can poison another's."""
    version = digest(agent.install, agent.version, [*agent.allow], image)
    return f"pane-agent-{agent.name}-{version}"


def installed(
    state: PaneStore, client: Client, agent: Agent, image: str | None, show: setup_commands.ShowStep
) -> dict[str, Mount]:
    """Install the agent if need be, and return the mounts that give it to a sandbox."""
    if not agent.install:
        return {}
    name = drive_name(agent, image)
    if not _exists(name, client):
        show(f"Installing {agent.name}, once for all panes")
        with state.lock("install", client.url, name):
            if not _exists(name, client):
                _install(client, agent, image, name)
    # Version 1 is pinned, so that whoever writes the drive later cannot change the agent.
    return {PREFIX: Mount(name, read_only=True, version=1)}


def _exists(name: str, client: Client) -> bool:
    with suppress(NotFoundError):
        return bool(Drive.get(name, client=client))
    return False


def _install(client: Client, agent: Agent, image: str | None, name: str) -> None:
    """Install onto a draft drive, which gets `name` only once the agent works.

    The sandbox that does this has no repository and no key.
    """
    helper = setup_commands.helper_name("install")
    draft = Drive.get_or_create(helper, idle_expiration="1d", client=client)
    try:
        with Sandbox.create(
            helper,
            image=image,
            mounts={PREFIX: draft},
            network=NetworkPolicy(presets=REGISTRIES, domains=[*dict.fromkeys(agent.allow)]),
            env={"PREFIX": PREFIX, "NPM_CONFIG_PREFIX": PREFIX},
            timeout=setup_commands.HELPER_TIMEOUT,
            persistent=False,
            client=client,
        ) as sandbox:
            for script in filter(None, (agent.install, agent.version)):
                summary = setup_commands.run(sandbox, f"set -e; {ON_PATH}\n{script}")
                what = f"The install of {agent.name}"
                setup_commands.require_success(sandbox, summary, what, code="agent_install_failed")
        try:
            draft.fork(name, version=1)
        except PinfoldError:
            if not _exists(name, client):  # If it exists, another machine was quicker.
                raise
    finally:
        with suppress(PinfoldError):
            draft.delete()
