"""Opens the WebSockets that carry a stream of bytes to a sandbox and back."""

from contextlib import suppress

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB
from pinfold.sdk.transport.api import error_from_response
from pinfold.sdk.transport.backends.origin import (
    SOCKET_OPTIONS,
    WEBSOCKET_OPEN_SECONDS,
    websocket_options,
)
from pinfold.sdk.transport.client import Client


async def open_tunnel(
    client: Client, target: str, *, timeout: float = WEBSOCKET_OPEN_SECONDS
) -> ClientConnection:
    origin, token = client._endpoint()
    options = websocket_options(origin, target)
    options["open_timeout"] = timeout
    try:
        tunnel = await connect(
            **options,
            additional_headers={"Authorization": f"Bearer {token}"},
            # Pings and the close queue behind data, for as long as its reader is slow.
            ping_interval=None,
            close_timeout=None,
            max_size=MIB,
        )
    except InvalidStatus as error:
        raise error_from_response(error.response.status_code, error.response.body) from None
    except (OSError, WebSocketException) as error:
        raise UnavailableError(f"Cannot reach {origin}: {error}.") from None
    with suppress(OSError):  # It may have been closed already, which its first use will show.
        for option in SOCKET_OPTIONS:
            tunnel.transport.get_extra_info("socket").setsockopt(*option)
    return tunnel
