"""This process honours `--on-exit delete` when the MCP server is killed, as it often is.

It waits for end-of-file on stdin, which comes however the MCP server dies, and then deletes the
sandboxes and drives with that server's prefix: `python -m pinfold.integrations.mcp.sweeper`.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator

from pinfold.model.errors import PinfoldError
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.drives import Drive
from pinfold.sdk.transport.client import Client


@contextlib.contextmanager
def sweeping(client: Client, prefix: str) -> Iterator[None]:
    """Delete all sandboxes and drives with `prefix` once the block ends or this process dies."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    with subprocess.Popen(
        # With -P, a file in the current directory cannot shadow a module.
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=flags,
    ) as process:
        assert process.stdin
        # Pass the URL and token, since the current context may change meanwhile.
        order = {"url": client.url, "token": client._endpoint().token, "prefix": prefix}
        process.stdin.write(json.dumps(order).encode())
        process.stdin.flush()
        yield


def _main() -> None:
    order = json.load(sys.stdin)
    client, prefix = Client(url=order["url"], token=order["token"]), order["prefix"]
    # Sandboxes first: a drive cannot go while one of them would mount it.
    for sandbox in list(Sandbox.list(prefix=prefix, client=client)):
        with contextlib.suppress(PinfoldError):
            sandbox.delete(missing_ok=True)
    for drive in list(Drive.list(prefix=prefix, client=client)):
        with contextlib.suppress(PinfoldError):
            drive.delete(missing_ok=True)


if __name__ == "__main__":
    _main()
