"""Commands that may run long and print much, and the short-lived sandboxes that run some."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

from pinfold.model.errors import PinfoldError
from pinfold.model.presets import REGISTRIES
from pinfold.sdk.commands.results import OutputDroppedError
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.sandbox.sync import Sandbox

ERRAND_TIMEOUT = timedelta(minutes=30)
HELPER_TIMEOUT = timedelta(hours=1)
"""A helper sandbox whose client was killed stops by then."""
_TAIL_CHARACTERS = 4000

Say: TypeAlias = Callable[[str], None]
"""Takes the step that has just begun."""


@dataclass(frozen=True, kw_only=True)
class Ran:
    exit_code: int
    reason: str | None
    """Why Pinfold ended it, if it did."""
    seconds: float
    tail: str
    """The end of both streams. It comes from the sandbox."""


class ErrandFailedError(PinfoldError):
    """`output` is the end of what the command printed."""

    def __init__(self, message: str, *, code: str, output: str) -> None:
        super().__init__(message, code=code)
        self.output = output


def helper_name(job: str) -> str:
    return f"pane-{job}-{os.urandom(6).hex()}"


def reaching(domains: list[str]) -> NetworkPolicy:
    return NetworkPolicy(presets=REGISTRIES, domains=[*dict.fromkeys(domains)])


def run(
    sandbox: Sandbox,
    script: str,
    *,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    timeout: timedelta = ERRAND_TIMEOUT,
) -> Ran:
    tail = ""
    with sandbox.stream(script, shell=True, cwd=cwd, env=env, timeout=timeout) as output:
        while True:
            try:
                for chunk in output:
                    tail = (tail + chunk.text)[-_TAIL_CHARACTERS:]
                break
            except OutputDroppedError:
                continue
        exit_code, info = output.command.wait(), output.command.info
    return Ran(
        exit_code=exit_code,
        reason=info.exit_reason.message if info.exit_reason else None,
        seconds=(info.duration or timedelta()).total_seconds(),
        tail=tail,
    )


def require_success(sandbox: Sandbox, ran: Ran, what: str, *, code: str) -> None:
    if not ran.exit_code:
        return
    message = f"{what} failed with {ran.exit_code}, and nothing of it was kept."
    if ran.reason:
        message += f" {ran.reason}"
    if refused := sandbox.network.suggest().domains[:8]:
        message += f" The network policy refused {', '.join(refused)}: see `allow` in pinfold.toml."
    raise ErrandFailedError(message, code=code, output=ran.tail)
