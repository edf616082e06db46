"""Builds netlink requests about links, addresses and routes, after linux/rtnetlink.h."""

import socket
import struct
from typing import NamedTuple

from pinfold.host.linux.netlink import (
    NLM_F_CREATE,
    NLM_F_EXCL,
    Request,
    attribute,
    exchange,
    nested,
    parse_attributes,
    text,
)

LOOPBACK_INDEX = 1

_RTM_NEWLINK, _RTM_DELLINK, _RTM_GETLINK, _RTM_SETLINK = 16, 17, 18, 19
_RTM_NEWADDR, _RTM_NEWROUTE, _RTM_GETROUTE, _RTM_NEWNEIGH = 20, 24, 26, 28
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_AF_SPEC, _IFLA_NET_NS_FD = 1, 3, 18, 26, 28
_IFLA_NUM_TX_QUEUES, _IFLA_NUM_RX_QUEUES = 31, 32
_IFLA_INFO_KIND, _IFLA_INFO_DATA, _VETH_INFO_PEER = 1, 2, 1
_IFLA_INET6_ADDR_GEN_MODE, _IN6_ADDR_GEN_MODE_NONE = 8, b"\1"
_IFA_ADDRESS, _IFA_LOCAL, _IFA_BROADCAST = 1, 2, 4
_NDA_DST, _NDA_LLADDR, _NUD_PERMANENT = 1, 2, 0x80
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_MULTIPATH, _RTA_VIA = 1, 4, 5, 9, 18
_RTN_UNICAST, _RTN_LOCAL = 1, 2
_RT_TABLE_MAIN, _RTPROT_STATIC, _RT_SCOPE_UNIVERSE, _RT_SCOPE_HOST = 254, 4, 0, 254
_RTM_F_FIB_MATCH = 0x2000
_IFF_UP = 1
_NEW = NLM_F_CREATE | NLM_F_EXCL

_LINK = struct.Struct("=4xiII")
_ADDRESS = struct.Struct("=BB2xi")
_NEIGHBOUR = struct.Struct("=B3xiH2x")
_ROUTE = struct.Struct("=BB2xBBBBI")


class Interface(NamedTuple):
    """An interface is one end of a veth pair."""

    name: str
    number: int
    mac: bytes
    address: str


class FoundRoute(NamedTuple):
    """This holds what the kernel says of the route to an address."""

    leaves_machine: bool
    on_link: bool
    prefix_length: int


def add_veth(near: Interface, far: Interface, *, far_namespace: int) -> Request:
    peer = _describe(far) + _u32(_IFLA_NET_NS_FD, far_namespace)
    data = nested(_IFLA_INFO_DATA, attribute(_VETH_INFO_PEER, peer))
    info = nested(_IFLA_LINKINFO, text(_IFLA_INFO_KIND, "veth"), data)
    return Request("add a veth pair", _RTM_NEWLINK, _NEW, _describe(near) + info)


def delete_link(index: int) -> Request:
    return Request("delete a link", _RTM_DELLINK, 0, _LINK.pack(index, 0, 0))


def set_up(index: int) -> Request:
    return Request("bring a link up", _RTM_SETLINK, 0, _LINK.pack(index, _IFF_UP, _IFF_UP))


def settle_link(index: int) -> Request:
    """Return a request to read a link, which makes the kernel act on its new carrier at once."""
    return Request("read a link", _RTM_GETLINK, 0, _LINK.pack(index, 0, 0))


def omit_ipv6_address(index: int) -> Request:
    mode = nested(socket.AF_INET6, attribute(_IFLA_INET6_ADDR_GEN_MODE, _IN6_ADDR_GEN_MODE_NONE))
    body = _LINK.pack(index, 0, 0) + nested(_IFLA_AF_SPEC, mode)
    return Request("turn IPv6 off", _RTM_SETLINK, 0, body)


def add_address(interface: Interface, prefix_length: int) -> Request:
    packed = socket.inet_aton(interface.address)
    body = _ADDRESS.pack(socket.AF_INET, prefix_length, interface.number)
    body += attribute(_IFA_LOCAL, packed) + attribute(_IFA_ADDRESS, packed)
    broadcast = int.from_bytes(packed) | (0xFFFFFFFF >> prefix_length)
    body += attribute(_IFA_BROADCAST, broadcast.to_bytes(4))
    return Request("add an address", _RTM_NEWADDR, _NEW, body)


def add_permanent_neighbour(index: int, neighbour: Interface) -> Request:
    body = _NEIGHBOUR.pack(socket.AF_INET, index, _NUD_PERMANENT)
    body += attribute(_NDA_DST, socket.inet_aton(neighbour.address))
    body += attribute(_NDA_LLADDR, neighbour.mac)
    return Request("add a neighbour", _RTM_NEWNEIGH, _NEW, body)


def add_default_route(index: int, via: str) -> Request:
    body = _default_route(_RT_SCOPE_UNIVERSE, _RTN_UNICAST, index)
    body += attribute(_RTA_GATEWAY, socket.inet_aton(via))
    return Request("add the default route", _RTM_NEWROUTE, _NEW, body)


def add_local_default_route() -> Request:
    """Return a request for a default route that treats every address as local."""
    body = _default_route(_RT_SCOPE_HOST, _RTN_LOCAL, LOOPBACK_INDEX)
    return Request("add the local route", _RTM_NEWROUTE, _NEW, body)


def find_route(link: socket.socket, address: bytes) -> FoundRoute:
    """Return the route that a packet to the packed address would take. This needs no privilege."""
    family = socket.AF_INET if len(address) == 4 else socket.AF_INET6
    # IPv4 knows its own and broadcast addresses best from the resolved route; IPv6 gives the
    # prefix only from the table's entry.
    flags = _RTM_F_FIB_MATCH if family == socket.AF_INET6 else 0
    body = _ROUTE.pack(family, 8 * len(address), 0, 0, 0, 0, flags) + attribute(_RTA_DST, address)
    (reply,) = exchange(link, Request("find a route", _RTM_GETROUTE, 0, body))
    _, prefix_length, _, _, _, kind, _ = _ROUTE.unpack_from(reply)
    attributes = parse_attributes(reply[_ROUTE.size :])
    on_link = attributes.keys().isdisjoint((_RTA_GATEWAY, _RTA_MULTIPATH, _RTA_VIA))
    return FoundRoute(kind == _RTN_UNICAST, on_link, prefix_length)


def _describe(interface: Interface) -> bytes:
    # Left to itself, veth makes a queue per CPU and then waits for RCU to drop all but one.
    return (
        _LINK.pack(interface.number, 0, 0)
        + text(_IFLA_IFNAME, interface.name)
        + attribute(_IFLA_ADDRESS, interface.mac)
        + _u32(_IFLA_NUM_TX_QUEUES, 1)
        + _u32(_IFLA_NUM_RX_QUEUES, 1)
    )


def _default_route(scope: int, kind: int, index: int) -> bytes:
    header = _ROUTE.pack(socket.AF_INET, 0, _RT_TABLE_MAIN, _RTPROT_STATIC, scope, kind, 0)
    return header + _u32(_RTA_OIF, index)


def _u32(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("=I", value))
