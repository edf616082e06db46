"""The `net` commands show and change what a sandbox may reach."""

import json
from collections.abc import Iterator
from typing import Annotated

from pinfold.cli.commands.sandboxes.shared import get_sandbox
from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsJson, Name
from pinfold.cli.options.declare import Group, argument, only
from pinfold.cli.options.network import parse_allowed
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.output.display import (
    ago,
    notify,
    print_json,
    print_records,
    print_table,
    printable,
)
from pinfold.cli.output.hints import allow_flag, refused_hosts
from pinfold.cli.output.outcome import UsageError
from pinfold.model.units import format_size
from pinfold.sdk.network.egress import ConnectionInfo, Network
from pinfold.sdk.network.policy import combined
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.values import Json


def show(name: Name, as_json: AsJson = False) -> None:
    """Show a sandbox's policy, and where its secrets go."""
    _print_policy(get_sandbox(name), as_json)


def set_(
    name: Name,
    flags: Annotated[SandboxFlags, only("allow", "deny", "mode", "policy_file", "secrets")],
    as_json: AsJson = False,
) -> None:
    """Replace a sandbox's policy and secrets, with immediate effect.

    Without --allow, --network or --policy, a --secret or a --deny is added to what it has.
    """
    options: SandboxSettings = flags.options()
    if not options:
        raise UsageError("Give --allow, --deny, --network, --policy or --secret.")
    sandbox = get_sandbox(name)
    sandbox.update(**options)
    _print_policy(sandbox, as_json)


def allow(
    name: Name,
    allowed: Annotated[list[str], argument("LIST", "The presets, domains and CIDRs to allow.")],
    as_json: AsJson = False,
) -> None:
    """Let a sandbox reach more, keeping the rest of its policy and its secrets."""
    more = combined(parse_allowed(allowed), merge=True)
    sandbox = get_sandbox(name)
    sandbox.network.set(more)
    _print_policy(sandbox, as_json)


def log(name: Name, as_json: AsJson = False) -> None:
    """List a sandbox's connections and look-ups, oldest first, with verdict, rule and bytes."""
    headings = ("STARTED", "VERDICT", "PROTOCOL", "TO", "RULE", "SENT", "RECEIVED", "NOTES")
    print_records(get_sandbox(name).network.log(), headings, _log_row, as_json)


def suggest(name: Name, as_json: AsJson = False) -> None:
    """Print the --allow that would have let the refused connections through.

    The sandbox chose these hosts, so read them before you allow them. Any exceptions that only the
    operator can add go to stderr.
    """
    sandbox = get_sandbox(name)
    suggestion = sandbox.network.suggest()
    if as_json:
        print_json(suggestion.raw)
        return
    if hosts := refused_hosts(suggestion):
        policy = sandbox.info.raw["networkPolicy"]
        kept = [*policy.get("allowedDomains", ()), *policy.get("allowedCIDRs", ())]
        denials = (f"--deny {each}" for each in policy.get("deniedCIDRs", ()))
        print(printable(" ".join([allow_flag([*kept, *hosts]), *denials])))
        new = allow_flag(hosts).removeprefix("--allow ")
        notify(f"To apply it now, keeping any secrets: pinfold net allow {name} {new}")
    if suggestion.exceptions:
        listed = json.dumps(suggestion.exceptions)
        notify(f"Only the operator can add these to network.exceptions in config.toml: {listed}")
    if not hosts and not suggestion.exceptions:
        notify("Nothing was refused that a policy or an exception would allow.")


def presets(as_json: AsJson = False) -> None:
    """List the presets of --allow. A registry's hosts are those of the default image."""
    found = Network.presets(client=connect())
    if as_json:
        print_json(found)
    else:
        print_table(("PRESET", "HOSTS"), ((name, " ".join(each)) for name, each in found.items()))


def _print_policy(sandbox: Sandbox, as_json: bool) -> None:
    policy = sandbox.info.raw["networkPolicy"]
    if as_json:
        print_json(policy)
    elif policy["mode"] == "custom":
        print_table(("ACTION", "TARGET", "DETAIL"), policy_rows(policy))
    else:
        print(printable(policy["mode"]))


def policy_rows(policy: Json) -> Iterator[tuple[str, str, str]]:
    for cidr in policy.get("deniedCIDRs", ()):
        yield "deny", cidr, ""
    for target in (*policy.get("allowedDomains", ()), *policy.get("allowedCIDRs", ())):
        yield "allow", target, ""
    for rule in policy.get("injectionRules", ()):
        yield "secret", rule["domain"], ", ".join(rule["headerNames"]) + _conditions(rule)
    for rule in policy.get("forwardRules", ()):
        yield "forward", rule["domain"], f"to {rule['forwardURL']}{_conditions(rule)}"
    for rule in policy.get("responseRules", ()):
        yield "answer", rule["domain"], f"with {rule['statusCode']}{_conditions(rule)}"


def _conditions(rule: Json) -> str:
    """Describe the requests that a rule is limited to, as in " for GET /v1/*"."""
    match = rule.get("match", {})
    parts = ["|".join(match.get("method", ()))]
    parts += (text + "*" * (kind == "startsWith") for kind, text in match.get("path", {}).items())
    parts += (f"matching {each}" for each in ("queryString", "headers") if each in match)
    return f" for {' '.join(filter(None, parts))}" if match else ""


def _log_row(each: ConnectionInfo) -> tuple[str, ...]:
    target = each.host or each.address or "-"
    if each.protocol != "dns":
        target = f"[{target}]:{each.port}" if ":" in target else f"{target}:{each.port}"
    notes = (
        f"{each.count:,} times" if each.count > 1 else None,
        "open" if each.open else None,
        "brokered" if each.brokered else None,
        each.detail,
    )
    return (
        ago(each.started_at),
        each.verdict,
        each.protocol,
        target,
        each.rule,
        format_size(each.sent_bytes),
        format_size(each.received_bytes),
        ", ".join(filter(None, notes)),
    )


net = Group("See and change what a sandbox may reach.", show, set_, allow, log, suggest, presets)
