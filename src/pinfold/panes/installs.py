"""Installing each version of an agent once, on a drive that panes mount read-only."""

from contextlib import suppress

from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.panes import setup_commands
from pinfold.panes.agents import PREFIX, Agent
from pinfold.panes.state import State, digest
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.storage.drives import Drive
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client

ON_PATH = f'export PATH="{PREFIX}/bin:$PATH"'


def drive_name(agent: Agent, image: str | None) -> str:
    """It covers all that goes into the install, so no project can supply another's agent."""
    recipe = digest(agent.install, agent.version, [*agent.allow], image)
    return f"pane-agent-{agent.name}-{recipe}"


def installed(
    state: State, client: Client, agent: Agent, image: str | None, say: setup_commands.Say
) -> dict[str, Mount]:
    """The mounts that give a sandbox the agent."""
    if not agent.install:
        return {}
    name = drive_name(agent, image)
    if not _exists(name, client):
        say(f"Installing {agent.name}, once for all panes")
        with state.lock("install", client.url, name):
            if not _exists(name, client):
                _install(client, agent, image, name)
    # Whoever writes the drive later makes another version.
    return {PREFIX: Mount(name, read_only=True, version=1)}


def _exists(name: str, client: Client) -> bool:
    with suppress(NotFoundError):
        return bool(Drive.get(name, client=client))
    return False


def _install(client: Client, agent: Agent, image: str | None, name: str) -> None:
    """On a draft, which gets the name only once it works. No repository or key is near it."""
    helper = setup_commands.helper_name("install")
    draft = Drive.get_or_create(helper, idle_expiration="1d", client=client)
    try:
        with Sandbox.create(
            helper,
            image=image,
            mounts={PREFIX: draft},
            network=setup_commands.reaching([*agent.allow]),
            env={"PREFIX": PREFIX, "NPM_CONFIG_PREFIX": PREFIX},
            timeout=setup_commands.HELPER_TIMEOUT,
            persistent=False,
            client=client,
        ) as sandbox:
            for script in filter(None, (agent.install, agent.version)):
                ran = setup_commands.run(sandbox, f"set -e; {ON_PATH}\n{script}")
                what = f"The install of {agent.name}"
                setup_commands.require_success(sandbox, ran, what, code="agent_install_failed")
        try:
            draft.fork(name, version=1)
        except PinfoldError:
            if not _exists(name, client):  # Or else another machine was quicker.
                raise
    finally:
        with suppress(PinfoldError):
            draft.delete()
