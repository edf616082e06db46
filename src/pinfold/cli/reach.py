"""Telling people how to reach a sandbox, and what it could not reach."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress

from pinfold.cli.display import complain
from pinfold.model.errors import PinfoldError
from pinfold.sdk.network.network import NetworkSuggestion, is_cidr
from pinfold.sdk.sandbox.sync import Sandbox

_MOST_MENTIONED = 8


def mention_previews(sandbox: Sandbox) -> None:
    for port in sandbox.info.ports:
        complain(f"Port {port} is at {sandbox.url(port)}")


def mention_refusals(sandbox: Sandbox) -> None:
    """For after a failure, in one line. The log goes with the sandbox."""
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
            complain(". ".join(reversed(said)))


def refused_hosts(suggestion: NetworkSuggestion) -> list[str]:
    """The sandbox chose these names. One with a comma or a star would allow more than itself."""
    plain = [each for each in suggestion.domains if re.fullmatch(r"\w[\w.-]*", each, re.ASCII)]
    return [*plain, *suggestion.cidrs]


def allow_flag(hosts: Iterable[str]) -> str:
    """Safe to paste. A name of one label gets a dot, or it could pass for a preset."""
    items = (each if "." in each or each == "*" or is_cidr(each) else f"{each}." for each in hosts)
    return f"--allow {shlex.quote(','.join(items))}"


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_MENTIONED
    return ", ".join(names[:_MOST_MENTIONED]) + (f" and {more:,} more" if more > 0 else "")
