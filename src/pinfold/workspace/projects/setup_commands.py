"""Runs installs, set-ups and tests, which may take long and print much, and keeps their tail."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

from pinfold.model.errors import PinfoldError
from pinfold.sdk.commands.results import OutputDroppedError
from pinfold.sdk.sandbox.sync_sandbox import Sandbox

COMMAND_TIMEOUT = timedelta(minutes=30)
HELPER_TIMEOUT = timedelta(hours=1)
"""The timeout of a helper sandbox, which stops it even if its client was killed."""
_TAIL_CHARACTERS = 4000

ShowStep: TypeAlias = Callable[[str], None]
"""A function that shows the user the step that has just begun."""


@dataclass(frozen=True, kw_only=True)
class CommandSummary:
    """Says how a command ended, and holds the last of its output."""

    exit_code: int
    reason: str | None
    """Why Pinfold ended it, if it did."""
    seconds: float
    tail: str
    """The end of its stdout and stderr together. This text comes from the sandbox."""


class SetupCommandError(PinfoldError):
    """An install or a set-up failed. `details["output"]` is the end of what it printed."""


def helper_name(job: str) -> str:
    """Name a helper, which is a short-lived sandbox for one install, set-up or login."""
    return f"pane-{job}-{os.urandom(6).hex()}"


def run(
    sandbox: Sandbox, script: str, *, cwd: str | None = None, timeout: timedelta = COMMAND_TIMEOUT
) -> CommandSummary:
    tail = ""
    with sandbox.stream(script, shell=True, cwd=cwd, timeout=timeout) as output:
        while True:
            try:
                for chunk in output:
                    tail = (tail + chunk.text)[-_TAIL_CHARACTERS:]
                break
            except OutputDroppedError:
                continue
        exit_code, info = output.command.wait(), output.command.info
    return CommandSummary(
        exit_code=exit_code,
        reason=info.exit_reason.message if info.exit_reason else None,
        seconds=(info.duration or timedelta()).total_seconds(),
        tail=tail,
    )


def require_success(sandbox: Sandbox, summary: CommandSummary, what: str, *, code: str) -> None:
    if not summary.exit_code:
        return
    message = f"{what} failed with {summary.exit_code}, and nothing of it was kept."
    if summary.reason:
        message += f" {summary.reason}"
    if refused := sandbox.network.suggest().domains[:8]:
        message += f" The network policy refused {', '.join(refused)}: see `allow` in pinfold.toml."
    raise SetupCommandError(message, code=code, details={"output": summary.tail})
