"""Encodes and sends netlink messages. Importing pyroute2 would more than double start-up time."""

import os
import socket
import struct
from typing import NamedTuple

NETLINK_ROUTE = 0
NETLINK_NETFILTER = 12

NLM_F_EXCL = 0x200
NLM_F_CREATE = 0x400
NLM_F_APPEND = 0x800

_NLM_F_REQUEST = 1
_NLMSG_ERROR = 2
_NLA_F_NESTED = 0x8000
_NLA_TYPE_MASK = 0x3FFF
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")


class Request(NamedTuple):
    """A request is one netlink message for the kernel."""

    step: str
    """What the request does, such as "add an address", for the message of an error."""
    kind: int
    flags: int
    body: bytes


def attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *members: bytes) -> bytes:
    return attribute(kind | _NLA_F_NESTED, b"".join(members))


def text(kind: int, value: str) -> bytes:
    return attribute(kind, value.encode() + b"\0")


def parse_attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while data:
        length, kind = _ATTRIBUTE.unpack_from(data)
        found[kind & _NLA_TYPE_MASK] = data[_ATTRIBUTE.size : length]
        data = data[length + -length % 4 :]
    return found


def open_socket(protocol: int) -> socket.socket:
    """Open a socket, which stays in the calling thread's present network namespace for good."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)


def exchange(link: socket.socket, *requests: Request) -> list[bytes]:
    """Send the requests in one call, and return the bodies of any replies.

    The kernel tries them all, and this raises for the first that failed.
    """
    link.send(
        b"".join(
            _HEADER.pack(_HEADER.size + len(body), kind, flags | _NLM_F_REQUEST, number, 0) + body
            for number, (_, kind, flags, body) in enumerate(requests)
        )
    )
    replies, failure = [], None
    # The kernel has done the work, and queued every answer, by the time that `send` returns.
    while True:
        try:
            message = link.recv(16384)
        except BlockingIOError:
            break
        length, kind, _, number, _ = _HEADER.unpack_from(message)
        if kind != _NLMSG_ERROR:
            replies.append(message[_HEADER.size : length])
        elif (code := -struct.unpack_from("=i", message, _HEADER.size)[0]) and not failure:
            failure = code, f"cannot {requests[number].step}: {os.strerror(code)}"
    if failure:
        raise OSError(*failure)
    return replies
