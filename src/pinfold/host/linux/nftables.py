"""Builds an IPv4 prerouting chain and its expressions, after linux/netfilter/nf_tables.h."""

import struct
from collections.abc import Sequence

from pinfold.host.linux.netlink import NLM_F_APPEND, NLM_F_CREATE, Request, attribute, nested, text

_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEWTABLE, _DELTABLE, _NEWCHAIN, _NEWRULE = 0, 2, 3, 6
_NFPROTO_IPV4 = 2
_HOOK_PREROUTING = 0
_PRIORITY_MANGLE = -150
_VERDICT_REGISTER, _REGISTER = 0, 1
_META_L4PROTO = 16
_CMP_EQ, _CMP_NEQ = 0, 1
_NF_ACCEPT = 1
_REJECT_ICMP_UNREACH, _ICMP_PKT_FILTERED = 0, b"\x0d"
_HEADER = struct.Struct("!BxH")
_CHAIN = "prerouting"


def prerouting_table(name: str, rules: Sequence[bytes]) -> list[Request]:
    """Return one transaction that makes the table. A rule is its expressions, joined."""
    table = _HEADER.pack(_NFPROTO_IPV4, 0) + text(1, name)
    hook = nested(4, _number(1, _HOOK_PREROUTING), _number(2, _PRIORITY_MANGLE))
    changes = [
        ("add an nftables table", _NEWTABLE, table),
        ("add an nftables chain", _NEWCHAIN, table + text(3, _CHAIN) + hook + text(7, "filter")),
        *(
            ("add an nftables rule", _NEWRULE, table + text(2, _CHAIN) + nested(4, r))
            for r in rules
        ),
    ]
    return _transaction(changes, NLM_F_CREATE | NLM_F_APPEND)


def flush_ruleset() -> list[Request]:
    """Return one transaction that deletes every table of the namespace."""
    return _transaction([("delete the nftables tables", _DELTABLE, _HEADER.pack(0, 0))], 0)


def _transaction(changes: Sequence[tuple[str, int, bytes]], flags: int) -> list[Request]:
    batch = _HEADER.pack(0, _SUBSYSTEM)
    return [
        Request("use nftables", _BATCH_BEGIN, 0, batch),
        *(Request(step, _SUBSYSTEM << 8 | kind, flags, body) for step, kind, body in changes),
        Request("commit to nftables", _BATCH_END, 0, batch),
    ]


def protocol_is(protocol: int) -> bytes:
    return _compare_protocol(_CMP_EQ, protocol)


def protocol_is_not(protocol: int) -> bytes:
    return _compare_protocol(_CMP_NEQ, protocol)


def tproxy(port: int) -> bytes:
    load = _immediate(_REGISTER, attribute(1, struct.pack("!H", port)))
    return load + _expression("tproxy", _number(1, _NFPROTO_IPV4), _number(3, _REGISTER))


def accept() -> bytes:
    return _immediate(_VERDICT_REGISTER, nested(2, _number(1, _NF_ACCEPT)))


def reject() -> bytes:
    return _expression("reject", _number(1, _REJECT_ICMP_UNREACH), attribute(2, _ICMP_PKT_FILTERED))


def _compare_protocol(operator: int, protocol: int) -> bytes:
    load = _expression("meta", _number(1, _REGISTER), _number(2, _META_L4PROTO))
    value = nested(3, attribute(1, bytes([protocol])))
    return load + _expression("cmp", _number(1, _REGISTER), _number(2, operator), value)


def _immediate(register: int, data: bytes) -> bytes:
    return _expression("immediate", _number(1, register), nested(2, data))


def _expression(name: str, *attributes: bytes) -> bytes:
    return nested(1, text(1, name), nested(2, *attributes))


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!i", value))
