"""The `preview` and `port-forward` commands reach a sandbox's ports."""

import os
import re
import time
from contextlib import ExitStack
from typing import Annotated

from pinfold.cli.commands.sandboxes.shared import get_sandbox, open_sandbox
from pinfold.cli.options.common import AsJson, Name
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.display import notify, print_json, print_table, printable
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.network.ports import LOOPBACK


def preview(
    name: Name,
    port: Annotated[
        int | None, argument("PORT", "The port. By default, each exposed one.", min=1, max=65535)
    ] = None,
    expiration: Annotated[
        str | None,
        option("--expiration DURATION", "Let a private preview's token last this long, not a day."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print the URL of a port, exposing it if need be."""
    sandbox = get_sandbox(name)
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
        wakes = {service.port for service in sandbox.services.list()}.issuperset(urls)
        remedy = "A visit wakes it" if wakes else f"`pinfold resume {name}` starts it"
        notify(f"Sandbox {name} has stopped. {remedy}.")


def port_forward(
    name: Name,
    specs: Annotated[
        list[str],
        argument("[LOCAL:]PORT", "The ports. LOCAL defaults to PORT, and 0 picks a free one."),
    ],
    address: Annotated[
        str, option("--address IP", "Listen on this address. Whoever can connect needs no token.")
    ] = LOOPBACK,
) -> None:
    """Carry TCP connections from local ports into a sandbox, until interrupted."""
    pairs = [_parse_pair(spec) for spec in specs]
    sandbox = open_sandbox(name)
    with ExitStack() as stack:
        lines = []
        for local, port in pairs:
            forward = sandbox.forward_port(
                port, local_port=local, local_host=address, on_error=lambda e: notify(e.message)
            )
            try:
                host, bound = stack.enter_context(forward)
            except OSError as error:
                number = error.errno or 0  # A negative number is a failed name look-up.
                cause = os.strerror(number) if number > 0 else "no such address"
                raise InvalidRequestError(
                    f"Cannot listen on {address} port {local}: {cause}. 0:{port} picks a free port."
                ) from None
            lines.append(f"{f'[{host}]' if ':' in host else host}:{bound} -> {name}:{port}")
        print("\n".join(lines), flush=True)
        while True:
            time.sleep(1)  # A signal that another thread takes does not wake this one.


def _parse_pair(spec: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", spec):
        local, port = int(match[1] or match[2]), int(match[2])
        if local <= 65535 and 1 <= port <= 65535:
            return local, port
    raise UsageError(f"{spec!r} must look like PORT or LOCAL:PORT, with numbers up to 65535.")
