"""Reaches the ports of a sandbox, through a preview URL or by forwarding a local port."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.sdk.session import SandboxLink
from pinfold.sdk.transport.api import Call
from pinfold.sdk.values import Duration, milliseconds, present

LOOPBACK = "127.0.0.1"


class LocalAddress(NamedTuple):
    """Says where a forwarded port listens. `socket.create_connection` takes it as it is."""

    host: str
    port: int


async def preview_url(link: SandboxLink, port: int, expiration: Duration | None) -> str:
    await link.refresh()  # Someone else may have changed its ports, or made them private.
    urls: dict[int, str] = {each["port"]: each["url"] for each in link.raw.get("routes", ())}
    if port not in urls:
        raise InvalidRequestError(
            f"Sandbox {link.name} does not expose port {port}. Call update(ports={[*urls, port]})."
        )
    if not link.raw.get("privatePreviews"):
        return urls[port]
    body = present(expiration=milliseconds(expiration, "expiration"))
    call = Call("POST", f"{link.extras_path}/preview-token", body=body, idempotent=True)
    return f"{urls[port].rstrip('/')}/?pinfold_token={(await link.api.json(call))['token']}"


@asynccontextmanager
async def forwarding(
    link: SandboxLink,
    port: int,
    local: LocalAddress,
    on_error: Callable[[PinfoldError], object] | None,
) -> AsyncIterator[LocalAddress]:
    """Listen on `local` during the block, and forward its connections to the sandbox's `port`."""
    from pinfold.sdk.network.forwarder import Forwarder  # asyncio is slow to import.

    if not (1 <= port <= 65535 and 0 <= local.port <= 65535):
        raise InvalidRequestError("A port is a number from 1 to 65535.")
    family = socket.AF_INET6 if ":" in local.host else socket.AF_INET
    with socket.create_server(local, family=family) as listener:
        await link.resume(link.wait)
        bound = LocalAddress(*listener.getsockname()[:2])
        forwarder = Forwarder(link, port, listener, on_error)
        try:
            yield bound
        finally:
            with link.api.backend.shielded():
                await link.api.backend.offload(forwarder.close)
