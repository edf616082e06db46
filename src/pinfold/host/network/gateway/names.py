"""The synthetic addresses that stand for names in one session.

They are handed out in sequence, from a random start, out of 134 million. So one that has been
forgotten, or that another session gave out, leads nowhere rather than to some other name. A ring
of records in a file carries them over to the next gateway.
"""

import ipaddress
import os
import secrets
import socket
import struct
from dataclasses import dataclass

SYNTHETIC = ipaddress.IPv4Network("240.0.0.0/5")
CAPACITY = 8192

_FIRST = int(SYNTHETIC.network_address)
_COUNT = SYNTHETIC.num_addresses
# A power of two, so that no record straddles two pages and a kill cannot tear one.
_RECORD = struct.Struct("=Q504p")


@dataclass(frozen=True, slots=True)
class Destination:
    """Where the sandbox sent a packet. A forgotten address has neither a name nor an address."""

    name: str | None
    address: str | None
    port: int


class Names:
    """Owns the descriptor."""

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
