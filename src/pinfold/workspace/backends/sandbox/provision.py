"""Creates a workspace's sandbox, for the first time or to replace one that was lost."""

import posixpath
from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from pinfold.sdk.network.policy import NetworkPolicy, allowing, combined, is_cidr, request_rules
from pinfold.sdk.network.secrets import Secret, secret_rules
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.options import SandboxInfo, SandboxOptions
from pinfold.sdk.storage.mounts import parse_mount
from pinfold.sdk.storage.snapshots import AsyncSnapshot
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import Json, present
from pinfold.workspace.interface import WorkspaceOptions
from pinfold.workspace.records import Notice, WorkspaceLostError, WorkspaceState
from pinfold.workspace.references import References

_REPLACES = "workspace-replaces"
"""This tag identifies a restored sandbox, in case the workspace's new state was never saved."""
_REFERENCES = "references"
"""This backend option has the fields of `References`, which only a restore reads."""


async def first_sandbox(
    state: WorkspaceState, options: WorkspaceOptions, *, create: bool
) -> AsyncSandbox:
    name = state.name or ""
    if not create:
        return await AsyncSandbox.get(name, client=options.backend.get("client"))
    settings = present(
        image=None if state.snapshot_id else options.image,
        snapshot=state.snapshot_id,
        ports=options.ports or None,
        mounts=options.drives or None,
        timeout=options.timeout,
        persistent=True,
    )
    settings |= _create_options(options)
    settings["network"] = _policy(state, options)
    settings["secrets"] = _secrets(state, options)
    return await AsyncSandbox.get_or_create(name, **settings)


def identity(info: SandboxInfo) -> str:
    """Return the creation time, which tells a sandbox from any other with the same name."""
    return str(info.raw["createdAt"])


def is_workspace_sandbox(info: SandboxInfo, state: WorkspaceState) -> bool:
    """Tell whether this is the sandbox that the state knows, or one restored in its place."""
    return state.data["identity"] in (identity(info), info.tags.get(_REPLACES))


def settings_to_remember(info: SandboxInfo) -> Json:
    """Return the options with which to restore the sandbox, should it be lost.

    They are the server's current values, so that a restore does not revert a policy change.
    """
    policy = dict(info.raw.get("networkPolicy") or {"mode": "deny-all"})
    brokered = {rule["domain"] for rule in policy.pop("injectionRules", ())}
    if policy.keys() & {"responseRules", "forwardRules"}:
        # Such rules restrict access and cannot be rebuilt from what is shown, so deny everything.
        policy, brokered = {"mode": "deny-all"}, set()
    # A restored sandbox is always persistent, and has the tags that its caller gives.
    names = (name for name in SandboxOptions.__annotations__ if name not in ("persistent", "tags"))
    settings = {name: _as_json(getattr(info, name, None)) for name in names}
    settings["image"] = None if info.runtime else info.image
    settings |= {"mounts": info.raw.get("mounts", {}), "network": policy}
    return present(**settings, brokered=sorted(brokered))


def _as_json(option: object) -> object:
    if isinstance(option, timedelta):
        return option.total_seconds()
    return list(option) if isinstance(option, tuple) else option


async def restore(state: WorkspaceState, options: WorkspaceOptions) -> AsyncSandbox:
    if references := options.backend.get(_REFERENCES):
        try:
            options = replace(
                options, backend={**References(**references).settings(), **options.backend}
            )
        except (InvalidRequestError, OSError) as error:
            cause = f"{error}." if isinstance(error, OSError) else error.message
            raise InvalidRequestError(
                f"Sandbox {state.name} is gone, and restoring it takes the variables and secrets "
                f"that it had. {cause} Provide that, and try again."
            ) from None
    settings: dict[str, Any] = {
        **_create_options(options),
        **state.data["settings"],
        "persistent": True,
    }
    settings["mounts"] = {path: parse_mount(raw) for path, raw in settings["mounts"].items()}
    # Adding a secret also allows its domain, so drop those whose domain the policy has lost.
    brokered = set(settings.pop("brokered"))
    rules = request_rules(options.backend.get("network") or NetworkPolicy())
    lent = NetworkPolicy.from_api({"allow": {key: rules[key] for key in rules.keys() & brokered}})
    settings["network"] = combined(lent, NetworkPolicy.from_api(settings["network"]))
    secrets = _secrets(state, options)
    settings["secrets"] = [each for each in secrets if secret_rules([each]).keys() <= brokered]
    tags = [*settings.get("tags", {}).items()][:4]  # A sandbox may have five tags.
    settings["tags"] = dict([*tags, (_REPLACES, state.data["identity"])])
    if snapshot := await _last_snapshot(state, options.backend.get("client")):
        settings |= {"snapshot": snapshot, "image": None, "runtime": None}
    elif all(mount.read_only or mount.discard for mount in settings["mounts"].values()):
        raise lost(state, "it has no checkpoint or drive to be restored from")
    try:
        return await AsyncSandbox.get_or_create(state.name or "", **settings)
    except NotFoundError as error:
        raise lost(state, f"it cannot be restored. {error.message.rstrip('.')}") from error


async def restore_services(sandbox: AsyncSandbox, options: WorkspaceOptions) -> None:
    """Add the services that a snapshot does not bring. Doing so twice changes nothing."""
    for name, service in References(**options.backend.get(_REFERENCES, {})).services().items():
        await sandbox.services.add(name, **service, wait=False)


def restored_notice(info: SandboxInfo, state: WorkspaceState) -> Notice:
    """Say what the sandbox lacks of the one that `state` knows."""
    files = (
        "Its files are back as they were at the last snapshot, so later changes are lost"
        if info.snapshot_id
        else "It has a fresh image, so all files are lost"
    )
    drives = f", except on the drives at {', '.join(info.mounts)}" if info.mounts else ""
    missing = {*state.data["settings"]["brokered"]} - {*settings_to_remember(info)["brokered"]}
    secrets = f"The secrets for {', '.join(sorted(missing))} are gone too. " if missing else ""
    return Notice(
        "restored",
        f"The workspace was lost and has been replaced. {files}{drives}. Every process is gone. "
        f"{secrets}Check which of your work is still there before you go on.",
    )


def lost(state: WorkspaceState, why: str) -> WorkspaceLostError:
    return WorkspaceLostError(f"Sandbox {state.name} is gone, and {why}.")


async def require_room_for_snapshot(
    info: SandboxInfo, checkpoints: Collection[str], client: Client | None
) -> None:
    """Raise if a checkpoint would evict a user's snapshot under the sandbox's snapshot limit."""
    if not (keep := info.raw.get("keepLastSnapshots")):
        return
    newest = [each.info async for each in AsyncSnapshot.list(sandbox=info.name, client=client)]
    for each in newest[keep["count"] - 1 :]:
        if each.origin == "manual" and each.id not in checkpoints:
            raise ConflictError(
                f"Sandbox {info.name} keeps its last {keep['count']} snapshots, so a checkpoint "
                f"would push out {each.id}. Let it keep more."
            )


async def _last_snapshot(state: WorkspaceState, client: Client | None) -> str | None:
    data = state.data
    for candidate in (data.get("saved"), state.snapshot_id, *data.get("checkpoints", ())):
        try:
            snapshot = await AsyncSnapshot.get(candidate, client=client) if candidate else None
        except NotFoundError:
            continue
        if snapshot and snapshot.info.status == "created":
            return snapshot.id
    return None


def _create_options(options: WorkspaceOptions) -> Json:
    return {name: value for name, value in options.backend.items() if name != _REFERENCES}


def _policy(state: WorkspaceState, options: WorkspaceOptions) -> NetworkPolicy | None:
    parts: list[NetworkPolicy] = [*filter(None, [options.backend.get("network")])]
    if options.allow is not None:
        parts.append(allowing(options.allow))
    if host := urlsplit((state.source and state.source.repo) or "").hostname:
        # With no policy given, the host is added to the server's default.
        source = allowing([host]) if is_cidr(host) else NetworkPolicy(domains=[host])
        return combined(*parts, source, merge=not parts)
    return combined(*parts) if parts else None


def _secrets(state: WorkspaceState, options: WorkspaceOptions) -> list[Secret]:
    secrets = list(options.backend.get("secrets", ()))
    if state.source and state.source.repo and options.git_token:
        secrets.append(
            Secret.git(state.source.repo, password=options.git_token, username=options.git_username)
        )
    return secrets


def with_directory(state: WorkspaceState, cwd: str) -> WorkspaceState:
    """Set the working directory: the state's own, or else one named after the repository."""
    repo = state.source and state.source.repo
    name = repo and repo.rstrip("/").rpartition("/")[2].removesuffix(".git").strip(".")
    directory = posixpath.normpath(posixpath.join(cwd, state.directory or name or "."))
    return replace(state, directory=directory)
