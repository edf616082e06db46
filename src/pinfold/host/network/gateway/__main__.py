"""The gateway starts here: it loads everything, gives up root, and serves."""

import gc
import logging
import socket
import sys

import dns.asyncbackend
import dns.rdata
import uvloop

from pinfold.host.network.gateway import jail
from pinfold.host.network.gateway.service import serve
from pinfold.host.network.protocol import LISTENER_FD


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # dnspython loads these at first use, when the installation may no longer be readable.
    dns.asyncbackend.set_default_backend("asyncio")
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    "".encode("idna")
    jail.enter(int(sys.argv[1]))
    listener = socket.socket(fileno=LISTENER_FD)
    # Listening again records this process as the peer, which is how a later server finds it.
    listener.listen()
    gc.freeze()
    uvloop.run(serve(listener))


main()
