"""`mcp`."""

import os
import re
import socket
import sys
from importlib.util import find_spec
from typing import Annotated, Literal

import typer

from pinfold.cli import network_options, options, storage_options
from pinfold.cli.completion import known
from pinfold.cli.connect import connect
from pinfold.cli.environment import gather_env
from pinfold.cli.outcome import UsageError
from pinfold.cli.secret_specs import parse_secrets
from pinfold.model.errors import PinfoldError
from pinfold.model.units import SECOND_MS, parse_duration
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.storage.drives import Drive

_TOKEN_VARIABLE = "PINFOLD_MCP_TOKEN"
_ADDRESS = r"(?:(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):)?(?P<port>[0-9]{1,5})"

Given = Annotated[
    list[str] | None,
    typer.Option(
        "--sandbox",
        metavar="NAME",
        help="Lend it this existing sandbox, as it is. Repeatable.",
        autocompletion=known.sandboxes,
    ),
]
Directory = Annotated[
    str | None, typer.Option("--workdir", metavar="DIR", help="The tools' working directory.")
]
IdleTimeout = Annotated[
    str,
    typer.Option(
        "--idle-timeout",
        metavar="DURATION",
        parser=options.duration,
        help="Stop a sandbox, keeping its files, this long after its last use.",
    ),
]
MaxSandboxes = Annotated[
    int, typer.Option("--max-sandboxes", metavar="N", min=0, help="How many it may make.")
]
MaxDrives = Annotated[
    int, typer.Option("--max-drives", metavar="N", min=0, help="How many it may make.")
]
DriveSize = Annotated[
    str,
    typer.Option(
        "--drive-size", metavar="SIZE", parser=options.size, help="Limit on each of those."
    ),
]
OnExit = Annotated[
    Literal["stop", "delete", "keep"],
    typer.Option("--on-exit", help="What becomes of the sandboxes that it made."),
]
Address = Annotated[
    str | None,
    typer.Option(
        "--http",
        metavar="[HOST:]PORT",
        help=f"Serve HTTP instead of stdio, to clients that have the token in {_TOKEN_VARIABLE}.",
    ),
]
PublicHosts = Annotated[
    list[str] | None,
    typer.Option(
        "--public-host", metavar="NAME", help="A name by which HTTP clients reach it. Repeatable."
    ),
]


def register(app: typer.Typer) -> None:
    app.command()(mcp)


def mcp(
    given: Given = None,
    directory: Directory = None,
    image: options.Image = None,
    vcpus: options.Vcpus = None,
    memory: options.Memory = None,
    disk: storage_options.Disk = None,
    mounts: storage_options.Mounts = None,
    allow: network_options.Allow = None,
    deny: network_options.Deny = None,
    mode: network_options.Mode = None,
    policy_file: network_options.PolicyFile = None,
    secret_specs: network_options.Secrets = None,
    ports: network_options.Ports = None,
    private_previews: network_options.PrivatePreviews = None,
    env: options.Env = None,
    env_files: options.EnvFiles = None,
    idle_timeout: IdleTimeout = "30m",
    max_sandboxes: MaxSandboxes = 4,
    max_drives: MaxDrives = 4,
    drive_size: DriveSize = "10G",
    on_exit: OnExit = "stop",
    address: Address = None,
    public_hosts: PublicHosts = None,
) -> None:
    """Give sandboxes to an MCP client, such as Claude Code.

    These options apply to every sandbox that the model makes, and it cannot change them.
    """
    if find_spec("mcp") is None:
        from pinfold.model.extras import how_to_install

        raise PinfoldError(f"The MCP server needs more packages. {how_to_install('mcp')}")
    import asyncio

    from pinfold.integrations.mcp.grant import Grant

    if not (given or max_sandboxes):
        raise UsageError("With --max-sandboxes 0, lend one with --sandbox.")
    if public_hosts and not address:
        raise UsageError("--public-host needs --http.")
    token = _token() if address else ""
    listener = _listen(address, bool(public_hosts)) if address else None
    grant = Grant(
        settings={
            "image": image,
            "vcpus": vcpus,
            "memory": memory,
            "disk": disk,
            "network": network_options.parse_policy(mode, allow, deny, policy_file),
            "secrets": parse_secrets(secret_specs),
            "private_previews": private_previews is not False,
        },
        mounts=storage_options.parse_mounts(mounts) or {},
        ports=ports or (),
        env=gather_env(env, env_files) or {},
        sandboxes=given or (),
        directory=directory,
        idle_seconds=parse_duration(idle_timeout) / SECOND_MS,
        max_sandboxes=max_sandboxes,
        max_drives=max_drives,
        drive_size=drive_size,
        on_exit=on_exit,
        client=connect(),
    )
    # A mistake in these is the operator's to see now, not the model's later.
    for name in grant.sandboxes:
        Sandbox.get(name, client=grant.client)
    for mount in grant.mounts.values():
        Drive.get(mount.drive, client=grant.client)
    from pinfold.integrations.mcp.transports import Http, serve  # It takes a second to import.

    if listener:
        host, port = listener.getsockname()[:2]
        place = f"[{host}]" if ":" in host else host
        print(f"Serving MCP at http://{place}:{port}/mcp", file=sys.stderr, flush=True)
    elif sys.stdin.isatty():
        print("Waiting for an MCP client on stdin. Ctrl-D ends it.", file=sys.stderr)
    asyncio.run(serve(grant, Http(listener, token, public_hosts or ()) if listener else None))


def _token() -> str:
    token = os.environ.get(_TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise UsageError(
            f"--http needs a token of 16 or more ASCII characters, with no space. "
            f"Try: export {_TOKEN_VARIABLE}=$(openssl rand -hex 32)"
        )
    return token


def _listen(address: str, is_public: bool) -> socket.socket:
    if not (match := re.fullmatch(_ADDRESS, address)) or int(match["port"]) > 65535:
        raise UsageError("--http takes a port, or HOST:PORT.")
    host = (match["host"] or "127.0.0.1").strip("[]")
    if host not in ("127.0.0.1", "localhost", "::1") and not is_public:
        raise UsageError(
            "Beyond loopback, the token travels unencrypted unless a TLS proxy is in front. "
            "To go ahead, give the name that clients will use as --public-host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, int(match["port"])), family=family)
