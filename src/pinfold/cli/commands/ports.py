"""`preview` and `port-forward`."""

import os
import re
import time
from contextlib import ExitStack
from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.connect import connect
from pinfold.cli.display import complain, print_json, print_table, printable
from pinfold.cli.endings import mention_ending
from pinfold.cli.outcome import UsageError
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.sdk.network.ports import LOOPBACK
from pinfold.sdk.sandbox.sync import Sandbox


def register(app: typer.Typer) -> None:
    app.command()(preview)
    app.command("port-forward")(port_forward)


def preview(
    name: options.Name,
    port: Annotated[
        int | None,
        typer.Argument(metavar="PORT", min=1, max=65535, help="By default, those that it exposes."),
    ] = None,
    expiration: Annotated[
        str | None,
        typer.Option(
            "--expiration",
            metavar="DURATION",
            parser=options.duration,
            help="How long the token of a private preview lasts. By default, a day.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Print the URL of a port, exposing it if need be."""
    sandbox = Sandbox.get(name, client=connect())
    if port and port not in sandbox.info.ports:
        sandbox.update(ports=[*sandbox.info.ports, port])
    ports = (port,) if port else sandbox.info.ports
    urls = {each: sandbox.url(each, expiration=expiration) for each in ports}
    if as_json:
        print_json([{"port": each, "url": url} for each, url in urls.items()])
    elif not urls:
        raise InvalidRequestError(f"{name} exposes no port. Try `pinfold preview {name} 3000`.")
    elif len(urls) == 1:
        print(printable(urls[ports[0]]))
    else:
        print_table(("PORT", "URL"), ((str(each), url) for each, url in urls.items()))
    if urls and sandbox.info.status != "running":
        complain(f"Sandbox {name} has stopped. `pinfold resume {name}` starts it.")


def port_forward(
    name: options.Name,
    specs: Annotated[
        list[str],
        typer.Argument(metavar="[LOCAL:]PORT", help="LOCAL defaults to PORT. 0 picks a free one."),
    ],
    address: Annotated[
        str,
        typer.Option(
            "--address", metavar="IP", help="Where to listen. Whoever can connect needs no token."
        ),
    ] = LOOPBACK,
) -> None:
    """Carry TCP connections from local ports into a sandbox, until interrupted."""
    pairs = [_parse_pair(spec) for spec in specs]
    sandbox = mention_ending(Sandbox.get(name, client=connect()))
    with ExitStack() as stack:
        lines = []
        for local, port in pairs:
            forward = sandbox.forward_port(
                port, local_port=local, local_host=address, on_error=_complain_of
            )
            try:
                host, bound = stack.enter_context(forward)
            except OSError as error:
                number = error.errno or 0  # Negative ones are from the look-up of a name.
                cause = os.strerror(number) if number > 0 else "no such address"
                raise InvalidRequestError(
                    f"Cannot listen on {address} port {local}: {cause}. 0:{port} picks a free port."
                ) from None
            lines.append(f"{f'[{host}]' if ':' in host else host}:{bound} -> {name}:{port}")
        print("\n".join(lines), flush=True)
        while True:
            time.sleep(1)  # A signal that another thread takes does not wake this one.


def _complain_of(error: PinfoldError) -> None:
    complain(error.message)


def _parse_pair(spec: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", spec):
        local, port = int(match[1] or match[2]), int(match[2])
        if local <= 65535 and 1 <= port <= 65535:
            return local, port
    raise UsageError(f"{spec!r} must look like PORT or LOCAL:PORT, with numbers up to 65535.")
