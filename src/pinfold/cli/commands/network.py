"""`net ...`."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from pinfold.cli import network_options, options
from pinfold.cli.connect import connect
from pinfold.cli.display import ago, complain, print_json, print_table, printable
from pinfold.cli.outcome import UsageError
from pinfold.cli.reach import allow_flag, refused_hosts
from pinfold.cli.secret_specs import parse_secrets
from pinfold.model.units import format_size
from pinfold.sdk.network.network import ConnectionInfo, Network
from pinfold.sdk.network.policy import combined
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.values import Json


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="See and change what a sandbox may reach.")
    group.command()(show)
    group.command("set")(replace)
    for command in (allow, log, suggest, presets):
        group.command()(command)
    app.add_typer(group, name="net")


def show(name: options.Name, as_json: options.AsJson = False) -> None:
    """Show a sandbox's policy, and where its secrets go."""
    _print_policy(Sandbox.get(name, client=connect()), as_json)


def replace(
    name: options.Name,
    allowed: network_options.Allow = None,
    deny: network_options.Deny = None,
    mode: network_options.Mode = None,
    policy_file: network_options.PolicyFile = None,
    secret_specs: network_options.Secrets = None,
    as_json: options.AsJson = False,
) -> None:
    """Replace a sandbox's policy and secrets, at once.

    With no --allow, --network or --policy, a --secret or a --deny is added to what it has.
    """
    policy = network_options.parse_policy(mode, allowed, deny, policy_file)
    secrets = parse_secrets(secret_specs)
    if policy is None and not secrets:
        raise UsageError("Give --allow, --deny, --network, --policy or --secret.")
    sandbox = Sandbox.get(name, client=connect())
    sandbox.update(network=policy, secrets=secrets)
    _print_policy(sandbox, as_json)


def allow(
    name: options.Name,
    allowed: Annotated[
        list[str], typer.Argument(metavar="LIST", help="Presets, domains and CIDRs.")
    ],
    as_json: options.AsJson = False,
) -> None:
    """Let a sandbox reach more, keeping the rest of its policy and its secrets."""
    more = combined(network_options.parse_allowed(allowed), merge=True)
    sandbox = Sandbox.get(name, client=connect())
    sandbox.network.set(more)
    _print_policy(sandbox, as_json)


def log(name: options.Name, as_json: options.AsJson = False) -> None:
    """List a sandbox's connections and look-ups, oldest first."""
    connections = Sandbox.get(name, client=connect()).network.log()
    if as_json:
        print_json([each.raw for each in connections])
        return
    headings = ("STARTED", "VERDICT", "PROTOCOL", "TO", "RULE", "SENT", "RECEIVED", "NOTES")
    print_table(headings, map(_log_row, connections))


def suggest(name: options.Name, as_json: options.AsJson = False) -> None:
    """Print the policy that would have allowed the connections that were refused.

    The sandbox chose these hosts, so read them before you allow them.
    """
    sandbox = Sandbox.get(name, client=connect())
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
        complain(f"To apply it now, keeping any secrets: pinfold net allow {name} {new}")
    if suggestion.exceptions:
        listed = json.dumps(suggestion.exceptions)
        complain(f"Only the operator can add these to network.exceptions in config.toml: {listed}")
    if not hosts and not suggestion.exceptions:
        complain("Nothing was refused that a policy or an exception would allow.")


def presets(as_json: options.AsJson = False) -> None:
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
        print_table(("ACTION", "TARGET", "DETAIL"), _policy_rows(policy))
    else:
        print(printable(policy["mode"]))


def _policy_rows(policy: Json) -> Iterator[tuple[str, str, str]]:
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
