"""What all sessions share: chiefly the operator's options, ready to use."""

from pinfold.host.network import patterns
from pinfold.host.network.buffers import Ledger
from pinfold.host.network.gateway.guard import Guard
from pinfold.host.network.gateway.relay import Pipe
from pinfold.host.network.gateway.resolver import Upstream
from pinfold.host.network.settings import NetworkOptions


class Commons:
    def __init__(self) -> None:
        self.live_sessions = 0
        self.pipe = Pipe()
        self.guard = Guard()
        self.ledger = Ledger(lambda: self.limits)
        self.apply(NetworkOptions(), hosts="", resolv_conf="")

    def apply(self, options: NetworkOptions, *, hosts: str, resolv_conf: str) -> None:
        self.guard.apply(options)
        self.options = options
        self.limits = options.limits
        self.upstream = Upstream(options.resolvers, hosts=hosts, resolv_conf=resolv_conf)
        self.proxy = patterns.parse_proxy(url) if (url := options.upstream_proxy) else None
        self.no_proxy = [e for text in options.no_proxy for e in patterns.parse_no_proxy(text)]
