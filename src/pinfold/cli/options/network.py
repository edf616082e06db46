"""Parses the flags that say what a sandbox may reach into a network policy."""

import re

from pinfold.cli.output.outcome import UsageError
from pinfold.model.egress.presets import PRESETS
from pinfold.sdk.network.policy import NetworkPolicy, combined, is_cidr
from pinfold.sdk.network.policy_files import read_policy


def parse_policy(
    mode: str | None, allow: list[str] | None, deny: list[str] | None, file: str | None
) -> NetworkPolicy | None:
    """Combine the flags into one policy. `--deny` alone is added to the existing policy."""
    parts = [] if file is None else [read_policy(file)]
    if allow:
        parts.append(parse_allowed(allow))
    if mode:
        parts.append(NetworkPolicy.from_api({"mode": mode}))
    denied = split_lists(deny or [])
    if wrong := next((each for each in denied if not is_cidr(each)), None):
        raise UsageError(f"--deny takes addresses or CIDRs like 203.0.113.0/24, not {wrong!r}.")
    if not parts and not denied:
        return None
    return combined(*parts, NetworkPolicy(denied_cidrs=denied), merge=not parts)


def parse_allowed(lists: list[str]) -> NetworkPolicy:
    """Sort the items of `--allow` into presets, domains and CIDRs."""
    domains, presets, cidrs = [], [], []
    for item in split_lists(lists):
        if item in PRESETS:
            presets.append(item)
        elif is_cidr(item):
            cidrs.append(item)
        elif not re.fullmatch(r"[\w*.-]+", item):
            # The error does not quote the item, which may be a URL with a login in it.
            raise UsageError(
                "Allow a preset, a CIDR, or a domain alone, with no scheme, port or path."
            )
        elif "." in item or item == "*":
            domains.append(item.removesuffix("."))
        else:
            raise _no_such_preset(item)
    return NetworkPolicy(domains=domains, presets=presets, allowed_cidrs=cidrs)


def split_lists(lists: list[str]) -> list[str]:
    return [item for each in lists for item in each.replace(",", " ").split()]


def _no_such_preset(word: str) -> UsageError:
    from difflib import get_close_matches

    known = {"pip": "pypi", "gemini": "google", "claude": "anthropic"} | {p: p for p in PRESETS}
    close = get_close_matches(word.lower(), known, n=1)
    hint = f"Did you mean {known[close[0]]}?" if close else f"There are {', '.join(PRESETS)}."
    return UsageError(f"{word!r} is not a preset. {hint} For a host of that name, end it in a dot.")
