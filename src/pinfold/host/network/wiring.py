"""As root, this module wires a sandbox by veth to a new namespace where every address is local.

That namespace has no other link, so nothing leaves it except through the sockets made here. They
alone keep it alive: closing them destroys the namespace, and with it the sandbox's eth0.
"""

import contextlib
import ctypes
import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.host.linux import netlink, nftables, routing
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd, write_small
from pinfold.host.linux.routing import Interface
from pinfold.model.egress.places import NAMESERVER

DNS_PORT = 53
IP_PKTINFO = 8
SO_BUF_LOCK = 72
RESET_ON_CLOSE = struct.pack("=ii", 1, 0)

# Each session has this link to itself, so all can have the same addresses. The indexes are past
# those of the tunnel devices that some kernels put in every namespace.
_GATEWAY = Interface("sandbox", 100, bytes.fromhex("0270696e0001"), NAMESERVER)
_SANDBOX = Interface("eth0", 101, bytes.fromhex("0270696e0002"), "198.18.0.2")
_PREFIX_LENGTH = 30
_LISTENER_PORT = 1
_BACKLOG = 1024
_OPENING_WINDOW = 24 << 10
_SO_ATTACH_FILTER = 26

_RULES = nftables.prerouting_table(
    "pinfold",
    [
        nftables.protocol_is(socket.IPPROTO_TCP)
        + nftables.tproxy(_LISTENER_PORT)
        + nftables.accept(),
        # Reject all but UDP, or any address would answer a ping. UDP finds DNS or a closed port.
        nftables.protocol_is_not(socket.IPPROTO_UDP) + nftables.reject(),
    ],
)
_HEADERS_UNLESS_DNS = [
    (0xB1, 0, 0, 0),  # x = the length of the IP header
    (0x48, 0, 0, 2),  # a = the destination port
    (0x15, 0, 1, DNS_PORT),
    (0x06, 0, 0, 0),  # keep nothing
    (0x06, 0, 0, 68),  # keep both headers
]
_FILTER_CODE = ctypes.create_string_buffer(
    b"".join(struct.pack("=HBBI", *each) for each in _HEADERS_UNLESS_DNS)
)
_FILTER = struct.pack("HP", len(_HEADERS_UNLESS_DNS), ctypes.addressof(_FILTER_CODE))


class Sockets(NamedTuple):
    """Holds the three sockets through which the gateway gets all of one session's traffic."""

    streams: socket.socket
    """Accepts every TCP connection. The accepted socket's own address is the destination."""
    questions: socket.socket
    """Receives UDP for port 53 of any address."""
    refused: socket.socket
    """Sees the headers of all other UDP, which the kernel refuses."""


def wire(namespace: str) -> list[socket.socket]:
    """Give a sandbox a new eth0, replacing any old one, and return the gateway's sockets.

    They come in the order of `Sockets`. The worker calls this, with the path of the namespace.
    """
    with contextlib.ExitStack() as temporary, contextlib.ExitStack() as kept:
        sandbox_namespace = temporary.enter_context(closing_fd(os.open(namespace, os.O_RDONLY)))
        with linux.visiting(sandbox_namespace, "net"):
            inside = temporary.enter_context(netlink.open_socket(netlink.NETLINK_ROUTE))
            linux.unshare(linux.CLONE_NEWNET)
            outside = temporary.enter_context(netlink.open_socket(netlink.NETLINK_ROUTE))
            firewall = temporary.enter_context(netlink.open_socket(netlink.NETLINK_NETFILTER))
            sockets = _listen(kept)
            _refuse_without_rate_limit()
        netlink.exchange(firewall, *_RULES)
        _join(outside, inside, sandbox_namespace)
        kept.pop_all()
    return list(sockets)


def open_narrowly(stream: socket.socket, window: int) -> None:
    """Set a small receive window before the handshake, since TCP cannot retract a window."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    # Left locked, that size would also fix the window's scale, and it could never grow.
    stream.setsockopt(socket.SOL_SOCKET, SO_BUF_LOCK, 0)


def _listen(stack: contextlib.ExitStack) -> Sockets:
    streams = stack.enter_context(socket.socket())
    streams.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    # Accepted sockets inherit these. The gateway's death must not look like the end of a stream,
    # and urgent data must not make what it peeks at differ from what it passes on.
    streams.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
    streams.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)
    streams.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    open_narrowly(streams, _OPENING_WINDOW)
    streams.bind(("", _LISTENER_PORT))
    streams.listen(_BACKLOG)

    questions = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    questions.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    questions.setsockopt(socket.SOL_IP, IP_PKTINFO, 1)
    questions.bind(("", DNS_PORT))

    refused = stack.enter_context(socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_UDP))
    refused.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, _FILTER)
    return Sockets(streams, questions, refused)


def _refuse_without_rate_limit() -> None:
    """Lift the kernel's limit on ICMP errors, which would keep refused UDP clients waiting."""
    with _ignoring(errno.EROFS):
        write_small("/proc/sys/net/ipv4/icmp_ratemask", "0")


def _join(outside: socket.socket, inside: socket.socket, sandbox_namespace: int) -> None:
    with _ignoring(errno.ENODEV):
        netlink.exchange(inside, routing.delete_link(_SANDBOX.number))
    netlink.exchange(outside, routing.add_veth(_GATEWAY, _SANDBOX, far_namespace=sandbox_namespace))
    for link, near, far in ((outside, _GATEWAY, _SANDBOX), (inside, _SANDBOX, _GATEWAY)):
        with _ignoring(errno.EAFNOSUPPORT):
            netlink.exchange(link, routing.omit_ipv6_address(near.number))
        # All namespaces share one table of learnt neighbours, which 500 sessions would fill.
        neighbour = routing.add_permanent_neighbour(near.number, far)
        address = routing.add_address(near, _PREFIX_LENGTH)
        netlink.exchange(link, address, routing.set_up(near.number), neighbour)
    netlink.exchange(
        outside,
        routing.set_up(routing.LOOPBACK_INDEX),
        routing.add_local_default_route(),
        routing.settle_link(_GATEWAY.number),
    )
    netlink.exchange(inside, routing.add_default_route(_SANDBOX.number, _GATEWAY.address))


@contextlib.contextmanager
def _ignoring(code: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != code:
            raise
