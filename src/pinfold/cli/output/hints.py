"""Tells the user about causes that they would not guess, such as a limit or a refused host."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from pinfold.cli.output.display import notify
from pinfold.model.errors import PinfoldError
from pinfold.model.units import format_size
from pinfold.sdk.network.policy import is_cidr
from pinfold.sdk.records import Reason
from pinfold.sdk.sandbox.options import SandboxInfo
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client

if TYPE_CHECKING:  # It is slow to import, and only a failure needs it.
    from pinfold.sdk.network.egress import NetworkSuggestion

_EXPECTED = ("stopped", "paused", "snapshot", "timeout", "idle")
_NEARLY_FULL = 0.95


def unexpected_ending(info: SandboxInfo) -> Reason | None:
    """Return why a sandbox stopped, or None if it runs, was stopped on request or timed out."""
    reason = info.stop_reason
    return reason if reason and reason.code not in _EXPECTED else None


def deadline_verb(info: SandboxInfo) -> str:
    return "pauses" if info.pausable and info.persistent else "stops"


def mention_ending(sandbox: Sandbox) -> Sandbox:
    """Say why a sandbox stopped unexpectedly. Call this before a resume hides the cause."""
    if reason := unexpected_ending(sandbox.info):
        notify(f"Sandbox {sandbox.name} had stopped. {reason.message}")
    return sandbox


def mention_full_drives(mounts: Iterable[Mount], client: Client) -> None:
    """After a failure, name the drives that are nearly full: programs report that obscurely."""
    from pinfold.sdk.storage.drives import Drive

    for mount in mounts:
        if mount.read_only or mount.discard:
            continue
        with suppress(PinfoldError):
            info = Drive.get(mount.drive, client=client).info
            if info.size >= info.max_size * _NEARLY_FULL:
                notify(
                    f"The drive {info.name} holds {format_size(info.size)} of its "
                    f"{format_size(info.max_size)}. Delete files there, or use "
                    f"`pinfold drive set {info.name} --max-size SIZE`."
                )


_MOST_MENTIONED = 8


def mention_previews(sandbox: Sandbox) -> None:
    for port in sandbox.info.ports:
        notify(f"Port {port} is at {sandbox.url(port)}")


def mention_refusals(sandbox: Sandbox) -> None:
    """After a failure, name the hosts that were refused, before the sandbox's log is deleted."""
    with suppress(PinfoldError):
        suggestion, said = sandbox.network.suggest(), []
        if hosts := refused_hosts(suggestion):
            flag = allow_flag(hosts[:_MOST_MENTIONED])
            said.append(f"The network policy refused {_some(hosts)}. To permit that, add {flag}")
        if suggestion.exceptions:
            said.append(
                f"Only the operator can open {_some([*suggestion.exceptions])}, with "
                "network.exceptions in config.toml"
            )
        if said:
            notify(". ".join(reversed(said)))


def refused_hosts(suggestion: "NetworkSuggestion") -> list[str]:
    """List the refused hosts that are safe to suggest.

    The sandbox chose these names, and one with a comma or a star would allow more than itself.
    """
    plain = [each for each in suggestion.domains if re.fullmatch(r"\w[\w.-]*", each, re.ASCII)]
    return [*plain, *suggestion.cidrs]


def allow_flag(hosts: Iterable[str]) -> str:
    """Join hosts into an `--allow` flag that is safe to paste into a shell.

    A name with no dot gets a trailing one, or it could be read as a preset.
    """
    items = (each if "." in each or each == "*" or is_cidr(each) else f"{each}." for each in hosts)
    return f"--allow {shlex.quote(','.join(items))}"


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_MENTIONED
    return ", ".join(names[:_MOST_MENTIONED]) + (f" and {more:,} more" if more > 0 else "")
