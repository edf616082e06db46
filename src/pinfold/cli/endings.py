"""Telling people about causes that they would not guess, such as a limit that was reached."""

from collections.abc import Iterable
from contextlib import suppress

from pinfold.cli.display import complain
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.units import format_size
from pinfold.sdk.records import Reason
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.storage.drives import Drive
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client

_EXPECTED = ("stopped", "snapshot", "timeout")
_NEARLY_FULL = 0.95


def unexpected_ending(sandbox: Sandbox) -> Reason | None:
    if sandbox.info.status == "running":
        return None
    try:
        latest = next(sandbox.sessions(), None)
    except NotFoundError:  # It has just been removed.
        return None
    reason = latest.stop_reason if latest else None
    return reason if reason and reason.code not in _EXPECTED else None


def mention_ending(sandbox: Sandbox) -> Sandbox:
    """Call it before resuming, which would otherwise hide the cause."""
    if reason := unexpected_ending(sandbox):
        complain(f"Sandbox {sandbox.name} had stopped. {reason.message}")
    return sandbox


def mention_full_drives(mounts: Iterable[Mount], client: Client) -> None:
    """For after a failure. Where the kernel refuses the write, programs report it obscurely."""
    for mount in mounts:
        if mount.read_only or mount.discard:
            continue
        with suppress(PinfoldError):
            info = Drive.get(mount.drive, client=client).info
            if info.size >= info.max_size * _NEARLY_FULL:
                complain(
                    f"The drive {info.name} holds {format_size(info.size)} of its "
                    f"{format_size(info.max_size)}. Delete files there, or use "
                    f"`pinfold drive set {info.name} --max-size SIZE`."
                )
