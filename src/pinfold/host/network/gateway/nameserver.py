"""The gateway answers all of a session's DNS, whichever resolver the sandbox addresses.

No message is passed on. For an allowed name the gateway asks a question of its own, and for any
other name it asks nothing, so DNS cannot be used as a tunnel.
"""

import asyncio
import contextlib
import socket
import struct
from ipaddress import IPv4Network

import dns.edns
import dns.exception
import dns.flags
import dns.message
import dns.rdata
import dns.rrset
from dns.edns import EDECode
from dns.opcode import Opcode
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType
from dns.rdtypes.IN.A import A

from pinfold.host.network import patterns
from pinfold.host.network.gateway import sockets
from pinfold.host.network.gateway.dialer import Dialer
from pinfold.host.network.gateway.policy import Route
from pinfold.host.network.gateway.resolver import NoSuchNameError
from pinfold.host.network.gateway.synthetic import PUBLIC, RESERVED, SyntheticAddresses
from pinfold.host.network.gateway.throttling import Rate
from pinfold.host.network.gateway.verdicts import Attempt, ConnectionLog, RefusedError
from pinfold.host.network.wiring import DNS_PORT, IP_PKTINFO

_HEADER = struct.Struct("!6H")
_LONGEST_QUESTION = 512
_LONGEST_DATAGRAM = 1232
_MOST_PENDING = 256
_TTL_S = 60
_STREAM_IDLE_S = 10
_PACKET_INFO = struct.Struct("=I4s4s")
# Every other type is answered as empty: AAAA and HTTPS would lead around the synthetic address.
_RELAYED = (RdataType.MX, RdataType.SRV, RdataType.TXT)


class Nameserver:
    """Answers one session's DNS questions, over UDP and TCP."""

    def __init__(
        self, dialer: Dialer, names: SyntheticAddresses, log: ConnectionLog, rate: Rate
    ) -> None:
        self._dialer = dialer
        self._names = names
        self._log = log
        self._rate = rate
        self._pending: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for task in self._pending:
            task.cancel()

    def receive(self, server: socket.socket) -> None:
        space = socket.CMSG_SPACE(_PACKET_INFO.size)
        question, ancillary, _, client = server.recvmsg(_LONGEST_QUESTION, space)
        # The answer must come from the address that was asked.
        asked = _PACKET_INFO.unpack(ancillary[0][2])[2]
        source = [(socket.SOL_IP, IP_PKTINFO, _PACKET_INFO.pack(0, asked, bytes(4)))]

        async def reply() -> None:
            if answer := await self.answer(question, datagram=True):
                with contextlib.suppress(OSError):
                    server.sendmsg([answer], source, 0, client)

        task = asyncio.create_task(reply())
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def converse(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                async with asyncio.timeout(_STREAM_IDLE_S):
                    length = int.from_bytes(await _receive_exactly(client, 2))
                    if length > _LONGEST_QUESTION:
                        return
                    question = await _receive_exactly(client, length)
                await asyncio.sleep(self._rate.spend())
                if not (answer := await self.answer(question, datagram=False)):
                    return
                async with asyncio.timeout(_STREAM_IDLE_S):
                    await sockets.send_all(client, len(answer).to_bytes(2) + answer)
                sockets.reset_on_close(client, False)

    async def answer(self, wire: bytes, *, datagram: bool) -> bytes | None:
        """Return the answer to a DNS message, or None if it is not even a question."""
        if len(wire) < _HEADER.size:
            return None
        number, flags, questions, answers, authorities, extras = _HEADER.unpack_from(wire)
        if flags & dns.flags.QR:
            return None
        try:
            if (questions, answers, authorities) != (1, 0, 0) or extras > 1:
                raise dns.exception.FormError
            query = dns.message.from_wire(wire)
        except (dns.exception.DNSException, ValueError):
            return _HEADER.pack(number, dns.flags.QR | Rcode.FORMERR, 0, 0, 0, 0)
        response = dns.message.make_response(query, True, _LONGEST_DATAGRAM, pad=0)
        if query.opcode() != Opcode.QUERY or query.question[0].rdclass != RdataClass.IN:
            response.set_rcode(Rcode.NOTIMP)
        else:
            await self._fill(response)
        most = min(max(query.payload, 512), _LONGEST_DATAGRAM) if datagram else 65535
        return response.to_wire(max_size=most, prefer_truncation=True)

    async def _fill(self, response: dns.message.Message) -> None:
        question = response.question[0]
        # In this form, a dot or an odd byte within a label is escaped, and so makes no name.
        name = patterns.host_name(question.name.to_text())
        if name is None or name.endswith((".in-addr.arpa", ".ip6.arpa")):
            response.set_rcode(Rcode.NXDOMAIN)
            return
        attempt = self._log.begin("dns", name, None, DNS_PORT)
        try:
            if records := await self._records(name, question.rdtype, attempt):
                response.answer.append(dns.rrset.from_rdata_list(question.name, _TTL_S, records))
        except RefusedError as refusal:
            attempt.refuse(refusal)
            _explain(response, refusal)
        finally:
            self._log.end(attempt)

    async def _records(self, name: str, kind: RdataType, attempt: Attempt) -> list[dns.rdata.Rdata]:
        dialer = self._dialer
        try:
            route = dialer.policy.judge_name(name)
        except RefusedError as refusal:
            if dialer.policy.closed or kind not in (RdataType.A, RdataType.AAAA):
                raise
            # "No such host" would mislead. Given an address, the client connects, and gets a
            # refusal whose reason it can show to its user.
            if kind == RdataType.AAAA:
                return []
            attempt.refuse(refusal)
            return [self._synthetic(name, PUBLIC)]
        attempt.rule = route.rule
        if kind != RdataType.A and kind not in _RELAYED:
            return []
        if len(self._pending) > _MOST_PENDING:
            raise RefusedError("blocked", "question limit", "Too many look-ups are unanswered.")
        if kind == RdataType.A:
            within = await self._range_for(name, route)
            records = [self._synthetic(name, within)] if within else []
        else:
            records = await dialer.resolver.records(dialer.shared.upstream, name, kind)
        attempt.verdict = "allowed"
        return records

    async def _range_for(self, name: str, route: Route) -> IPv4Network | None:
        """Return the range that is as public as the name's addresses, or None if it has none."""
        guard = self._dialer.shared.guard
        # A rule can answer for a host that does not exist, and a proxy may know more than we do.
        if route.rules or self._dialer.proxy_resolves(name, None, route):
            return RESERVED if guard.trusts(name, None) else PUBLIC
        if not (addresses := await self._dialer.addresses(name)):
            return None
        return PUBLIC if all(map(guard.is_public, addresses)) else RESERVED

    def _synthetic(self, name: str, within: IPv4Network) -> dns.rdata.Rdata:
        try:
            address = self._names.address_for(name, within)
            if not self._dialer.policy.is_synthetic(address):
                address = self._names.address_for(name, RESERVED)
        except OSError as error:
            reason = f"The address for {name} cannot be recorded: {error.strerror}."
            raise RefusedError("failed", "", reason) from None
        return A(RdataClass.IN, RdataType.A, str(address))  # type: ignore[no-untyped-call]


def _explain(response: dns.message.Message, refusal: RefusedError) -> None:
    if isinstance(refusal, NoSuchNameError):
        response.set_rcode(Rcode.NXDOMAIN)
        return
    denied = refusal.verdict == "denied"
    # Not REFUSED, which clients take for a passing fault: npm would retry for over a minute.
    response.set_rcode(Rcode.NXDOMAIN if denied else Rcode.SERVFAIL)
    if response.edns >= 0:
        code = EDECode.BLOCKED if denied else EDECode.OTHER
        why = dns.edns.EDEOption(code, f"Pinfold: {refusal}"[:200])
        response.use_edns(0, 0, _LONGEST_DATAGRAM, options=[why])


async def _receive_exactly(client: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := await sockets.receive(client, count - len(data))):
            raise EOFError
        data += more
    return data
