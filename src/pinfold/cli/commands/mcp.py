"""The `mcp` command serves sandboxes to an MCP client."""

import os
import re
import socket
import sys
from importlib.util import find_spec
from typing import Annotated, Literal

from pinfold.cli.changes.options import UploadFlags
from pinfold.cli.connect import connect
from pinfold.cli.options import known
from pinfold.cli.options.declare import option, without
from pinfold.cli.options.sandbox import NOT_FOR_WORKSPACES, SandboxFlags, parse_mounts
from pinfold.cli.output.display import print_stderr
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import PinfoldError
from pinfold.model.units import SECOND_MS, parse_duration
from pinfold.sdk.sandbox.options import SandboxOptions
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.drives import Drive
from pinfold.sdk.storage.snapshots import Snapshot

_TOKEN_VARIABLE = "PINFOLD_MCP_TOKEN"
_ADDRESS = r"(?:(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):)?(?P<port>[0-9]{1,5})"


def mcp(
    *,
    given: Annotated[
        list[str] | None,
        option(
            "--sandbox NAME...",
            "Lend the model an existing sandbox, as it is. The first is the default.",
            complete=known.sandboxes,
        ),
    ] = None,
    directory: Annotated[
        str | None, option("--workdir DIR", "Have the tools work in this directory.")
    ] = None,
    repository: Annotated[
        str | None,
        option("--project DIR", "Upload this repository to each sandbox that the model makes."),
    ] = None,
    upload: UploadFlags,
    flags: Annotated[SandboxFlags, without(*NOT_FOR_WORKSPACES)],
    idle_timeout: Annotated[
        str | None,
        option("--idle-timeout DURATION", "Stop a sandbox this long after its last call, not 30m."),
    ] = None,
    max_sandboxes: Annotated[
        int, option("--max-sandboxes N", "Let the model make this many sandboxes.", min=0)
    ] = 4,
    max_drives: Annotated[int, option("--max-drives N", "Let it make N drives.", min=0)] = 4,
    drive_size: Annotated[str, option("--drive-size SIZE", "Limit each drive it makes.")] = "10G",
    on_exit: Annotated[
        Literal["stop", "delete", "keep"],
        option("--on-exit", "Choose what becomes of the sandboxes that it made."),
    ] = "stop",
    address: Annotated[
        str | None,
        option("--http [HOST:]PORT", f"Serve HTTP instead, to whoever has {_TOKEN_VARIABLE}."),
    ] = None,
    public_hosts: Annotated[
        list[str] | None,
        option("--public-host NAME...", "Accept HTTP requests for this host name."),
    ] = None,
) -> None:
    """Give sandboxes to an MCP client, such as Claude Code.

    The sandbox's flags apply to every sandbox that the model makes, and it cannot change them. Only
    the default sandbox gets a --mount that is not read-only. With --port, no other port may have a
    preview. Previews are private unless you say otherwise.

    With --project, each is a pane that is set up as pinfold.toml says, and `pinfold pane apply`
    takes its changes. To agree to what that file asks for, run this once in a terminal.
    """
    if find_spec("mcp") is None:
        from pinfold.model.extras import how_to_install

        raise PinfoldError(f"The MCP server needs more packages. {how_to_install('mcp')}")
    import asyncio

    from pinfold.integrations.mcp.resources import DEFAULT_IDLE, Grant

    if not (given or max_sandboxes):
        raise UsageError("With --max-sandboxes 0, lend one with --sandbox.")
    if public_hosts and not address:
        raise UsageError("--public-host needs --http.")
    if repository is None and upload != UploadFlags():
        raise UsageError("--exclude, --include, --history and --trust need --project.")
    if repository is not None and (on_exit == "delete" or not max_sandboxes):
        raise UsageError(
            "With --project, the model works in sandboxes that it makes, and they must outlive it "
            "for you to apply that work. Drop --on-exit delete and --max-sandboxes 0."
        )
    token = _token() if address else ""
    listener = _listen(address, bool(public_hosts)) if address else None
    if repository is None:
        copies, options = None, flags.options()
        options.setdefault("private_previews", True)
        variables = options.pop("env", None) or {}  # They go to each command, not to the sandbox.
    else:
        from pinfold.cli.commands.panes.for_mcp import PaneCopies

        copies = PaneCopies(repository, flags, upload, idle_timeout)
        options, variables, idle_timeout = SandboxOptions(ports=flags.ports), {}, copies.idle
    grant = Grant(
        options=options,
        mounts=parse_mounts(flags.mounts) or {},
        env=variables,
        sandboxes=given or (),
        directory=directory,
        idle_seconds=parse_duration(idle_timeout or DEFAULT_IDLE) / SECOND_MS,
        max_sandboxes=max_sandboxes,
        max_drives=max_drives,
        drive_size=drive_size,
        on_exit=on_exit,
        wait=flags.wait or 0,
        copies=copies,
        client=connect(),
    )
    # Look these up now, so that a wrong name fails for the operator, and not later for the model.
    for name in grant.sandboxes:
        Sandbox.get(name, client=grant.client)
    for mount in grant.mounts.values():
        Drive.get(mount.drive, client=grant.client)
    if flags.snapshot:
        Snapshot.get(flags.snapshot, client=grant.client)
    from pinfold.integrations.mcp.transports import Http, serve  # It takes a second to import.

    if listener:
        host, port = listener.getsockname()[:2]
        place = f"[{host}]" if ":" in host else host
        print_stderr(f"Serving MCP at http://{place}:{port}/mcp")
    elif sys.stdin.isatty():
        print_stderr("Waiting for an MCP client on stdin. Ctrl-D ends it.")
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
