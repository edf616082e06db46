"""This package gives each session its only way to the network.

The server, as root, wires a session to sockets in a namespace that leads nowhere else. The
`gateway` package is the unprivileged process that serves those sockets.
"""

from pinfold.host.network.patterns import normalise_cidr, normalise_domain
from pinfold.host.network.settings import (
    HOST_ALIAS,
    AccessToken,
    Limits,
    NetworkOptions,
    SessionNetwork,
    Summary,
)
from pinfold.host.network.supervisor import Network
from pinfold.model.egress.places import NAMESERVER

__all__ = [
    "HOST_ALIAS",
    "NAMESERVER",
    "AccessToken",
    "Limits",
    "Network",
    "NetworkOptions",
    "SessionNetwork",
    "Summary",
    "normalise_cidr",
    "normalise_domain",
]
