"""A synthetic address is one that the gateway makes up to stand for a name.

A real address could be shared by many names, and a denied name's must not be looked up.
"""

import os
import secrets
import struct
from ipaddress import IPv4Address, IPv4Network

PUBLIC = IPv4Network("28.0.0.0/8")
"""SSRF filters take this range for public. It is assigned, but serves nothing to the internet."""
RESERVED = IPv4Network("240.0.0.0/5")
"""SSRF filters refuse this range, as they would the private addresses that it stands for."""
CAPACITY = 8192

# A record's size is a power of two, so that none straddles two pages and a kill cannot tear one.
_RECORD = struct.Struct("=Q504p")
MOST_SAVED_BYTES = CAPACITY * _RECORD.size


class SyntheticAddresses:
    """Assigns a number to each name that one session looks up, and so an address in each range.

    Numbers go in sequence, from a random start, out of millions. So an expired address, or
    another session's, leads nowhere rather than to some other name. The mapping is saved for the
    next gateway as a ring of records in the file `fd`, which this object closes.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        saved = os.pread(fd, min(os.fstat(fd).st_size, MOST_SAVED_BYTES), 0)
        records = _RECORD.iter_unpack(saved[: len(saved) - len(saved) % _RECORD.size])
        self._names = {serial: name.decode() for serial, name in sorted(records) if name}
        self._serials = {name: serial for serial, name in self._names.items()}
        start = CAPACITY * secrets.randbelow(RESERVED.num_addresses // CAPACITY)
        self._next: int = max(self._names, default=start - 1) + 1

    def address_for(self, name: str, within: IPv4Network) -> IPv4Address:
        serial = self._serials.get(name)
        # An address that is soon to be forgotten is not given out again.
        if serial is None or serial < self._next - CAPACITY // 2:
            serial = self._assign(name)
        return within[serial % within.num_addresses]

    def name_at(self, address: IPv4Address) -> str | None:
        """Return the name that a synthetic address stands for, or None if it has expired."""
        count = (PUBLIC if address in PUBLIC else RESERVED).num_addresses
        return self._names.get(self._next - (self._next - int(address)) % count)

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
