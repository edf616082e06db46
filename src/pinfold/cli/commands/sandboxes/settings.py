"""The `show` and `update` commands print and change one sandbox's settings."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pinfold.cli.commands.sandboxes.network import policy_rows
from pinfold.cli.commands.sandboxes.shared import get_sandbox
from pinfold.cli.options.common import AsJson, Name
from pinfold.cli.options.declare import option, without
from pinfold.cli.options.sandbox import STARTING_FILES, SandboxFlags
from pinfold.cli.output.display import counted, notify, print_json, printable, span, until
from pinfold.cli.output.hints import deadline_verb
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import ForbiddenError, NotFoundError
from pinfold.model.units import MIB, format_duration, format_size
from pinfold.sdk.sandbox.options import SandboxInfo
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.values import Json

_NEXT_SESSION = ("vcpus", "memory", "processes", "disk", "timeout", "env", "mounts", "pausable")
"""The settings that a running session keeps as they were."""

_COLLECTIONS = ("env", "tags", "ports", "mounts")


def show(name: Name, as_json: AsJson = False) -> None:
    """Print a sandbox's state and settings, without waking it. No secret or value is shown."""
    sandbox = get_sandbox(name)
    extras: dict[str, Any] = {}
    with suppress(ForbiddenError):  # A token for one user sees only the sandbox itself.
        extras["session"] = next(sandbox.sessions()).raw if sandbox.info.status != "pending" else {}
    with suppress(ForbiddenError, NotFoundError):  # One that is being created has none yet.
        extras["services"] = [
            {key: value for key, value in each.raw.items() if key != "args"}
            for each in sandbox.services.list()
        ]
    if as_json:
        print_json({**sandbox.info.raw, **extras})
    else:
        _print_facts(_facts(sandbox.info, extras))


def update(
    name: Name,
    flags: Annotated[SandboxFlags, without("engine", "wait", *STARTING_FILES)],
    persistent: Annotated[
        bool | None,
        option("--persistent", "Choose whether a stop saves its files.", opposite="--ephemeral"),
    ] = None,
    clear: Annotated[
        list[str] | None,
        option("--clear WHAT...", "First drop all of its env, tags, ports or mounts."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change a sandbox's settings, and print those that differ afterwards.

    --env, --tag, --port and --mount add to what it has. --allow, --network and --policy replace its
    policy and its secrets, as in `pinfold net set`. Limits, --timeout, --env, --mount and
    --pausable wait for the next session, and the rest applies at once.
    """
    settings: dict[str, Any] = {**flags.options()}
    if persistent is not None:
        settings["persistent"] = persistent
    for each in clear or ():
        if each not in _COLLECTIONS:
            raise UsageError(f"--clear takes {', '.join(_COLLECTIONS)}, not {each!r}.")
        settings.setdefault(each, [] if each == "ports" else {})
    if not settings:
        raise UsageError("Give a setting to change. `pinfold update --help` lists them.")
    sandbox = get_sandbox(name)
    before = sandbox.info
    for each in settings.keys() & {"tags", "ports", "mounts"} - {*(clear or ())}:
        kept = getattr(before, each)
        settings[each] = [*kept, *settings[each]] if each == "ports" else kept | settings[each]
    after = sandbox.update(merge_env="env" in settings.keys() - {*(clear or ())}, **settings)
    if as_json:
        print_json(after.raw)
    else:
        old, new = _facts(before, {}), _facts(after, {})
        for facts in (old, new):  # "none" would read as if they had been deleted.
            facts["Snapshots"] = facts["Snapshots"] or ["all are kept"]
        changed = (label for label in {**old, **new} if old.get(label) != new.get(label))
        _print_facts({label: new.get(label) or ["none"] for label in changed if label != "Status"})
    waiting = [each for each in _NEXT_SESSION if each in settings]
    if before.idle and "timeout" in waiting:  # It takes the idle time's place at once.
        waiting.remove("timeout")
    if waiting and after.status == "running":
        notify(
            f"The running session keeps its {', '.join(waiting)}. "
            f"To start the next one: pinfold stop {name} && pinfold resume {name}"
        )


def _print_facts(facts: Mapping[str, list[str]]) -> None:
    for label, lines in facts.items():
        for number, line in enumerate(lines):
            print(f"{'' if number else label:11}{printable(line)}")


def _facts(info: SandboxInfo, extras: Json) -> dict[str, list[str]]:
    """Describe a sandbox as lines by their label. A label with no lines is not shown."""
    raw, session = info.raw, extras.get("session") or {}
    limits = [_limits(raw)]
    if session and info.status == "running" and _limits(session) != limits[0]:
        limits = [_limits(session), f"from the next session: {limits[0]}"]
    accelerator = f" ({session['accelerator']})" if session.get("accelerator") else ""
    privacy = " (private)" if info.private_previews else ""
    return {
        "Name": [info.name],
        "Status": [_status(info)],
        "Image": [info.runtime or info.image or ""],
        "Engine": [info.engine + accelerator],
        "Directory": [raw["cwd"]],
        "Limits": limits,
        deadline_verb(info).capitalize(): [
            f"once idle for {span(info.idle)}" if info.idle else f"after {span(info.timeout)}"
        ],
        "Processes": [session["pinfoldRestore"]["message"]] if "pinfoldRestore" in session else [],
        "Files": [_files(info)],
        "Snapshots": [*_retention(raw)],
        "Drives": [_mount(path, mount) for path, mount in info.mounts.items()],
        "Ports": [f"{each['port']} at {each['url']}{privacy}" for each in raw.get("routes", ())],
        "Services": [*map(_service, extras.get("services", ()))],
        "Network": _network(raw["networkPolicy"]),
        "Variables": [", ".join(info.env_names)] if info.env_names else [],
        "Tags": [f"{key}={value}" for key, value in info.tags.items()],
        "Session": [info.session_id],
        "Created": [info.created_at.astimezone().strftime("%Y-%m-%d %H:%M %Z")],
    }


def _status(info: SandboxInfo) -> str:
    if info.status == "running" and info.expires_at:
        when = f"in {until(info.expires_at)}{' if unused' * bool(info.idle)}"
        return f"running, and {deadline_verb(info)} {when}"
    status = "paused" if info.paused else info.status
    return f"{status}. {info.stop_reason.message}" if info.stop_reason else status


def _limits(machine: Json) -> str:
    return (
        f"{counted(machine['vcpus'], 'CPU')}, {format_size(machine['memory'] * MIB)} of memory, "
        f"{format_size(machine['diskBytes'])} of disk, {machine['processes']:,} processes"
    )


def _files(info: SandboxInfo) -> str:
    fate = "saved at each stop" if info.persistent else "not saved at a stop"
    if info.snapshot_id:
        fate += f"; it resumes from {info.snapshot_id}"
    if info.files_expire_at:
        fate += f", which expires in {until(info.files_expire_at)}"
    return fate


def _retention(raw: Json) -> Iterator[str]:
    if keep := raw.get("keepLastSnapshots"):
        yield f"the latest {keep['count']} are kept"
    if expiration_ms := raw.get("snapshotExpiration"):
        yield f"each expires once unused for {format_duration(expiration_ms)}"


def _mount(path: str, mount: Mount) -> str:
    """Spell a mount as `--mount` takes it."""
    version = f"@{mount.version}" if mount.version else ""
    mode = ":ro" if mount.read_only else ":discard" if mount.discard else ""
    if mount.keep:
        mode = f":keep={','.join(mount.keep)}"
    return f"{mount.drive}{version}:{path}{mode}"


def _service(raw: Json) -> str:
    """Describe a service without its arguments, which may hold a secret."""
    port = f" on port {raw['port']}" if raw.get("port") else ""
    failure = f". {raw['failure']['message']}" if raw.get("failure") else ""
    return f"{raw['name']} ({raw['command']}){port}: {raw['status']}{failure}"


def _network(policy: Json) -> list[str]:
    if policy["mode"] != "custom":
        return [policy["mode"]]
    return [" ".join(filter(None, row)) for row in policy_rows(policy)] or ["deny-all"]
