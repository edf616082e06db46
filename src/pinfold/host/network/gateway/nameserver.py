"""The gateway answers all of a session's DNS, whichever resolver the sandbox addresses.

No message is passed on. For an allowed name the gateway asks a question of its own, and for any
other name it asks nothing, so DNS cannot be used as a tunnel.
"""

import asyncio
import contextlib
import ipaddress
import os
import secrets
import socket
import struct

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
from pinfold.host.network.gateway.policy import Destination, Route
from pinfold.host.network.gateway.resolver import NoSuchNameError
from pinfold.host.network.gateway.throttling import Rate
from pinfold.host.network.gateway.verdicts import Attempt, ConnectionLog, RefusedError
from pinfold.host.network.wiring import DNS_PORT, IP_PKTINFO

SYNTHETIC = ipaddress.IPv4Network("240.0.0.0/5")
CAPACITY = 8192

_FIRST = int(SYNTHETIC.network_address)
_COUNT = SYNTHETIC.num_addresses
# A record's size is a power of two, so that none straddles two pages and a kill cannot tear one.
_RECORD = struct.Struct("=Q504p")


class SyntheticAddresses:
    """Assigns a made-up address to each name that one session looks up.

    Addresses go in sequence, from a random start, out of 134 million. So an expired address, or
    another session's, leads nowhere rather than to some other name. The mapping is saved for the
    next gateway as a ring of records in the file `fd`, which this object closes.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        saved = os.pread(fd, min(os.fstat(fd).st_size, CAPACITY * _RECORD.size), 0)
        records = _RECORD.iter_unpack(saved[: len(saved) - len(saved) % _RECORD.size])
        self._names = {serial: name.decode() for serial, name in sorted(records) if name}
        self._serials = {name: serial for serial, name in self._names.items()}
        start = CAPACITY * secrets.randbelow(_COUNT // CAPACITY)
        self._next: int = max(self._names, default=start - 1) + 1

    def address_for(self, name: str) -> str:
        serial = self._serials.get(name)
        # An address that is soon to be forgotten is not given out again.
        if serial is None or serial < self._next - CAPACITY // 2:
            serial = self._assign(name)
        return socket.inet_ntoa((_FIRST + serial % _COUNT).to_bytes(4))

    def destination(self, address: str, port: int) -> Destination:
        offset = int.from_bytes(socket.inet_aton(address)) - _FIRST
        if not 0 <= offset < _COUNT:
            return Destination(None, address, port)
        return Destination(self._names.get(self._next - (self._next - offset) % _COUNT), None, port)

    def close(self) -> None:
        os.close(self._fd)

    def _assign(self, name: str) -> int:
        serial = self._next
        os.pwrite(self._fd, _RECORD.pack(serial, name.encode()), serial % CAPACITY * _RECORD.size)
        self._next += 1
        oldest = self._names.pop(serial - CAPACITY, None)
        if oldest and self._serials[oldest] == serial - CAPACITY:
            del self._serials[oldest]
        self._names[serial], self._serials[name] = name, serial
        return serial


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
            return [self._synthetic(name)]
        attempt.rule = route.rule
        if kind != RdataType.A and kind not in _RELAYED:
            return []
        if len(self._pending) > _MOST_PENDING:
            raise RefusedError("blocked", "question limit", "Too many look-ups are unanswered.")
        if kind == RdataType.A:
            records = [self._synthetic(name)] if await self._exists(name, route) else []
        else:
            records = await dialer.resolver.records(dialer.shared.upstream, name, kind)
        attempt.verdict = "allowed"
        return records

    async def _exists(self, name: str, route: Route) -> bool:
        # A rule can answer for a host that does not exist, and a proxy may know more than we do.
        if route.rules or self._dialer.proxy_resolves(name, None, route):
            return True
        return bool(await self._dialer.addresses(name))

    def _synthetic(self, name: str) -> dns.rdata.Rdata:
        try:
            address = self._names.address_for(name)
        except OSError as error:
            reason = f"The address for {name} cannot be recorded: {error.strerror}."
            raise RefusedError("failed", "", reason) from None
        return A(RdataClass.IN, RdataType.A, address)  # type: ignore[no-untyped-call]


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
