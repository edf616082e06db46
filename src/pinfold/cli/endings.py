"""Telling people when a sandbox was stopped for a reason that they would not guess."""

from pinfold.cli.display import complain
from pinfold.model.errors import NotFoundError
from pinfold.sdk.records import Reason
from pinfold.sdk.sync_sandbox import Sandbox

_EXPECTED = ("stopped", "snapshot", "timeout")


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
