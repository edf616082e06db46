"""Installs each version of an agent once, on a drive that panes mount read-only."""

from contextlib import suppress
from dataclasses import replace

from pinfold.model.egress.presets import REGISTRIES
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.panes.agents import PREFIX, Agent
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.drives import Drive
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects import setup_commands
from pinfold.workspace.projects.store import LocalStore, digest

ON_PATH = f'export PATH="{PREFIX}/bin:$PATH:{PREFIX}/node/bin"'
_NODE_IMAGE = "node24"
# Node finds its own libraries beside it, and takes the C library from the image.
_LEND_NODE = f"""
node=$(readlink -f "$(command -v node)")
mkdir -p {PREFIX}/node/bin {PREFIX}/node/lib
cp "$node" {PREFIX}/node/bin/
ldd "$node" | awk -v top="${{node%/bin/node}}/" 'index($3, top) == 1 {{ print $3 }}' |
    xargs -r cp -Lt {PREFIX}/node/lib
"""


def drive_name(agent: Agent, image: str | None, platform: str = "") -> str:
    """Name the drive by a hash of the install's inputs, so no project can poison another's."""
    version = digest(agent.install, agent.version, [*agent.allow], image, *filter(None, [platform]))
    return f"pane-agent-{agent.name}-{version}"


def installed(
    state: LocalStore,
    client: Client,
    agent: Agent,
    environment: ProjectEnvironment,
    show: setup_commands.ShowStep,
) -> dict[str, Mount]:
    """Install the agent if need be, and return the mounts that give it to a sandbox."""
    if not agent.install:
        return {}
    name = drive_name(agent, environment.image, environment.platform)
    if not _exists(name, client):
        show(f"Installing {agent.name}, once for all panes")
        with state.lock("install", client.url, name):
            if not _exists(name, client):
                _install(client, agent, environment, name)
    # Version 1 is pinned, so that whoever writes the drive later cannot change the agent.
    return {PREFIX: Mount(name, read_only=True, version=1)}


def _exists(name: str, client: Client) -> bool:
    with suppress(NotFoundError):
        return bool(Drive.get(name, client=client))
    return False


def _install(client: Client, agent: Agent, environment: ProjectEnvironment, name: str) -> None:
    """Install onto a draft drive, which gets `name` only once the agent works.

    The sandbox that does this has no repository and no key. For an image that has no npm, a
    built-in agent is installed on one that has, and takes that one's Node along.
    """
    helper = setup_commands.helper_name("install")
    draft = Drive.get_or_create(helper, idle_expiration="1d", client=client)
    try:
        what = f"The install of {agent.name}"
        if environment.lacks_npm and not agent.is_custom:
            _run(
                client,
                agent,
                replace(environment, image=_NODE_IMAGE),
                draft,
                [agent.install, _LEND_NODE],
                what,
            )
            what = f"The image has no Node: add nodejs and npm to it. Without them, {agent.name}"
            _run(client, agent, environment, draft, [agent.version], what)
        else:
            _run(client, agent, environment, draft, [agent.install, agent.version], what)
        try:
            draft.fork(name, version=1)
        except PinfoldError:
            if not _exists(name, client):  # If it exists, another machine was quicker.
                raise
    finally:
        with suppress(PinfoldError):
            draft.delete()


def _run(
    client: Client,
    agent: Agent,
    environment: ProjectEnvironment,
    drive: Drive,
    scripts: list[str | None],
    what: str,
) -> None:
    with Sandbox.create(
        drive.name,
        image=environment.image,
        engine=environment.engine,
        mounts={PREFIX: drive},
        network=NetworkPolicy(presets=REGISTRIES, domains=[*dict.fromkeys(agent.allow)]),
        env={"PREFIX": PREFIX, "NPM_CONFIG_PREFIX": PREFIX},
        timeout=setup_commands.HELPER_TIMEOUT,
        persistent=False,
        client=client,
    ) as sandbox:
        for script in filter(None, scripts):
            summary = setup_commands.run(sandbox, f"set -e; {ON_PATH}\n{script}")
            setup_commands.require_success(sandbox, summary, what, code="agent_install_failed")
