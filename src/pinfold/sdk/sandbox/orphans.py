"""A create that fails may leave its sandbox behind, under a name that only its caller knows."""

from contextlib import suppress

import anyio

from pinfold.model.errors import PinfoldError
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.transport.client import Client


async def delete_orphan(name: str, client: Client | None) -> None:
    """Delete the sandbox if it exists, even in a cancelled scope. A failure is ignored."""
    with anyio.CancelScope(shield=True), suppress(PinfoldError):
        await (await AsyncSandbox.get(name, client=client)).delete()
