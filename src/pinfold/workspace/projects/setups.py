"""Runs a project's set-up command, once for each state of its inputs.

It runs in a helper sandbox, with the files but no agent or model key. The uploaded files are then
taken out and the rest is saved as a snapshot, from which the project's sandboxes start.
"""

from contextlib import suppress
from operator import itemgetter

from pinfold.model.errors import NotFoundError
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.images import Images
from pinfold.sdk.storage.snapshots import Snapshot
from pinfold.sdk.transport.client import Client
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects import setup_commands
from pinfold.workspace.projects.config import ProjectConfig
from pinfold.workspace.projects.snapshot_files import ASIDE, merging_upload
from pinfold.workspace.projects.store import LocalStore, digest
from pinfold.workspace.transfer import Plan, Progress
from pinfold.workspace.transfer.safety.paths import join_records, parents

_KEPT_FOR = "14d"
_KEPT_PER_PROJECT = 3

# These run as root, because the set-up may have used sudo.
_REMOVE_UPLOAD = "xargs -0r rm -rf -- && rm -rf .git /var/tmp/pinfold-*"
_SET_ASIDE = f"""
set -e
xargs -0r rmdir -- 2>/dev/null || :  # A directory stays if the set-up put something in it.
mkdir {ASIDE}
find . -mindepth 1 -maxdepth 1 -exec mv -t {ASIDE} -- {{}} +
"""


def prepared(
    config: ProjectConfig,
    environment: ProjectEnvironment,
    plan: Plan,
    show: setup_commands.ShowStep,
    progress: Progress,
) -> str | None:
    """Return the snapshot that has the project's set-up, if any, and make it if need be."""
    client, state, project = config.client, config.state, config.project
    if not project.setup:
        return None
    inputs = state.transfers.fingerprint(plan, project.setup.inputs)
    start = environment.snapshot or image_version(client, environment.image)
    env = {**(environment.settings({"env": config.env})["env"] or {})}
    engine = filter(None, [environment.engine])  # A snapshot starts only on its own engine.
    key = digest(client.url, str(project.root), start, project.setup.run, env, inputs, *engine)
    with state.lock("setup", key):
        if known := state.read("setups", key):
            with suppress(NotFoundError):
                if Snapshot.get(known["snapshot"], client=client).info.status == "created":
                    return str(known["snapshot"])
        show(f"Running the set-up, once for these inputs: {project.setup.run}")
        snapshot = _build(config, environment, project.setup.run, plan, progress)
        _remember(state, client, digest(client.url, str(project.root)), key, snapshot)
        return snapshot


def image_version(client: Client, name: str | None) -> list[str | None]:
    """Identify an image by its name and its digest, since a name can move to another image."""
    return [name, Images.get(name, client=client).digest]


def _remember(state: LocalStore, client: Client, project: str, key: str, snapshot: str) -> None:
    """Record a new set-up's snapshot, and delete all but the project's latest few snapshots."""
    with state.lock("setups of", project):
        known = [each for each in state.read_all("setups") if each.get("project") == project]
        earlier = sorted((each for each in known if each["key"] != key), key=itemgetter("number"))
        number = max((each["number"] for each in known), default=0) + 1
        document = {"snapshot": snapshot, "project": project, "key": key, "number": number}
        state.write("setups", key, document)
        for each in earlier[::-1][_KEPT_PER_PROJECT - 1 :]:
            with suppress(NotFoundError):
                Snapshot.get(each["snapshot"], client=client).delete(when_unused=True)
            state.remove("setups", each["key"])


def _build(
    config: ProjectConfig,
    environment: ProjectEnvironment,
    script: str,
    plan: Plan,
    progress: Progress,
) -> str:
    """Run the set-up in a helper sandbox, and return the id of the snapshot of its results."""
    name, workspace = setup_commands.helper_name("setup"), environment.directory
    options = environment.settings(config.sandbox_options())
    options |= {"timeout": setup_commands.HELPER_TIMEOUT, "persistent": False, "ports": None}
    # Later starts share the result, so it must not depend on a drive or on one start's retention.
    options |= {"mounts": None, "keep_last_snapshots": None, "snapshot_expiration": None}
    with Sandbox.create(name, client=config.client, **environment.base, **options) as sandbox:
        with merging_upload(sandbox, environment, is_set_up=False):
            config.state.transfers.send(plan, sandbox, directory=workspace, progress=progress)
        summary = setup_commands.run(sandbox, f"set -e\n{script}", cwd=workspace)
        setup_commands.require_success(sandbox, summary, "The set-up", code="setup_failed")
        innermost_first = sorted({up for path in plan.files for up in parents(path)}, reverse=True)
        for step, paths in ((_REMOVE_UPLOAD, plan.files), (_SET_ASIDE, innermost_first)):
            listed = join_records(paths)
            sandbox.run(["sh", "-c", step], stdin=listed, cwd=workspace, sudo=True, check=True)
        return sandbox.snapshot(stop=True, expiration=_KEPT_FOR).id
