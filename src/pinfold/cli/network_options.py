"""The options that say what a sandbox may reach, and how it is reached."""

import json
import re
from typing import Annotated, Any, Literal

import typer

from pinfold.cli.outcome import UsageError
from pinfold.model.errors import InvalidRequestError
from pinfold.model.presets import PRESETS
from pinfold.model.text_files import bad_line, read_text
from pinfold.sdk.network.network import is_cidr
from pinfold.sdk.network.policy import NetworkPolicy, combined

Allow = Annotated[
    list[str] | None,
    typer.Option(
        "--allow",
        metavar="LIST",
        help="Reach only these presets, domains and CIDRs, as in pypi,example.com. Repeatable.",
    ),
]
Deny = Annotated[
    list[str] | None,
    typer.Option("--deny", metavar="CIDR", help="Never reach these addresses. Repeatable."),
]
Mode = Annotated[
    Literal["allow-all", "deny-all"] | None,
    typer.Option("--network", help="Reach the whole internet, or nothing."),
]
PolicyFile = Annotated[
    str | None, typer.Option("--policy", metavar="FILE", help="A policy in the API's JSON form.")
]
Secrets = Annotated[
    list[str] | None,
    typer.Option(
        "--secret",
        metavar="SECRET",
        help="Add a credential to its requests, without letting it in: anthropic, openai, google, "
        "'DOMAIN:HEADER=Bearer $KEY' or 'git:URL=$TOKEN', in single quotes. Repeatable.",
    ),
]
Ports = Annotated[
    list[int] | None,
    typer.Option(
        "--port", metavar="PORT", min=1, max=65535, help="Give a port a preview URL. Repeatable."
    ),
]
PrivatePreviews = Annotated[
    bool | None,
    typer.Option("--private-previews/--public-previews", help="Whether previews need a token."),
]


def parse_policy(
    mode: str | None, allow: list[str] | None, deny: list[str] | None, file: str | None
) -> NetworkPolicy | None:
    """The sum of all that is given. `--deny` alone subtracts from what it would otherwise reach."""
    parts = [] if file is None else [_read_policy(file)]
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
    domains, presets, cidrs = [], [], []
    for item in split_lists(lists):
        if item in PRESETS:
            presets.append(item)
        elif is_cidr(item):
            cidrs.append(item)
        elif not re.fullmatch(r"[\w*.-]+", item):
            # Not quoted: a URL may have a login in it.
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


def _read_policy(path: str) -> NetworkPolicy:
    text = read_text(path)
    try:
        return NetworkPolicy.from_api(json.loads(text, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        cause = f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        raise bad_line(path, error.lineno, cause) from None
    except (RecursionError, ValueError):
        raise InvalidRequestError(f"{path} nests too deeply, or has too long a number.") from None
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error.message}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last, and silently drop a rule or a denial."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidRequestError(f"The key {key[:80]!r} appears twice in one object.")
        found[key] = value
    return found
