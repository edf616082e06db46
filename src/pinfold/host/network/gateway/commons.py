"""What all sessions share: the operator's options, and the process's descriptors."""

import resource

from pinfold.host.network import patterns
from pinfold.host.network.gateway.guard import Guard
from pinfold.host.network.gateway.relay import Pipe
from pinfold.host.network.gateway.resolver import Upstream
from pinfold.host.network.settings import NetworkOptions

_FDS_PER_SESSION = 5
_FDS_PER_CONNECTION = 3
_MODEST_CONNECTIONS = 32


class Commons:
    def __init__(self) -> None:
        self.live_sessions = 0
        self.connections = 0
        self.pipe = Pipe()
        self.guard = Guard()
        self._most_fds = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.apply(NetworkOptions(), hosts="", resolv_conf="")

    def apply(self, options: NetworkOptions, *, hosts: str, resolv_conf: str) -> None:
        self.guard.apply(options)
        self.options = options
        self.limits = options.limits
        self.upstream = Upstream(options.resolvers, hosts=hosts, resolv_conf=resolv_conf)
        self.proxy = patterns.parse_proxy(url) if (url := options.upstream_proxy) else None
        self.no_proxy = [e for text in options.no_proxy for e in patterns.parse_no_proxy(text)]

    def has_room(self, held: int) -> bool:
        """For one more connection of a session that holds so many.

        As descriptors run short, the greedy are refused first. The last are kept for look-ups and
        for the server's orders.
        """
        used = self.live_sessions * _FDS_PER_SESSION + self.connections * _FDS_PER_CONNECTION
        return used < self._most_fds * (0.85 if held < _MODEST_CONNECTIONS else 0.6)
