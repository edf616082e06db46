"""Finds secrets in bytes, however those are cut up, and overwrites them with asterisks.

A mask is as long as its secret, so lengths, ranges and frames stay true.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote_from_bytes

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import Headers
from pinfold.model.network import Rule

_PRINTABLE = b"\t" + bytes(range(0x20, 0x7F))
_PUBLIC_HEADERS = frozenset(
    ["accept", "accept-language", "cache-control", "content-type", "host", "origin", "user-agent"]
)
_PLACEHOLDER_PASSWORDS = (b"x-oauth-basic", b"api_token")
_TOKEN_AS_USER = 20
"""A Basic user name this long is taken for a token."""


class Secrets:
    def __init__(self, literals: Iterable[bytes]) -> None:
        self.literals = {item for item in literals if len(item) >= limits.SHORTEST_SECRET}
        self.reach = max(map(len, self.literals), default=1) - 1
        """How far a secret can extend past any one of its bytes."""
        self.alphabet = bytes(set(_PRINTABLE).union(*self.literals))

    def __bool__(self) -> bool:
        return bool(self.literals)

    def mask(self, data: bytes) -> bytes:
        return _mask(data, data, self.literals)

    def mask_headers(self, headers: Headers) -> Headers:
        # A name may have been through a change of case, as all are in HTTP/2.
        lowered = [literal.lower() for literal in self.literals]
        return [(_mask(name, name.lower(), lowered), self.mask(value)) for name, value in headers]

    def begun(self, data: bytes) -> int:
        """The length of the longest end of `data` that is the start of a secret."""
        for start in range(max(0, len(data) - self.reach), len(data)):
            tail = data[start:]
            if any(len(item) > len(tail) and item.startswith(tail) for item in self.literals):
                return len(tail)
        return 0


class Redactor:
    """Masks one stream.

    It holds back any final run of text that is shorter than a secret, not just a true prefix.
    Otherwise a client that gets a guess echoed would see, from where the pieces break, whether
    the guess begins a secret, and so learn it a byte at a time. A line break ends the run, so
    server-sent events and JSON lines never wait.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""
        self._held_masked = b""

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        """Returns what is safe to pass on."""
        window = self._held + data
        masked = self._secrets.mask(window)
        if self._held_masked != self._held:  # The end of a secret whose start has gone.
            start = bytes(
                before if before != raw else now
                for raw, before, now in zip(self._held, self._held_masked, masked, strict=False)
            )
            masked = start + masked[len(start) :]
        tail = window[max(0, len(window) - self._secrets.reach) :]
        self._held, self._held_masked = window, masked
        return self._release(keep=len(tail) - len(tail.rstrip(self._secrets.alphabet)))

    def relent(self) -> bytes:
        """For a stream that has paused: gives up all but a true prefix of a secret."""
        return self._release(keep=self._secrets.begun(self._held))

    def finish(self) -> bytes:
        """At the end of a body or message, which no secret can cross."""
        return self._release(keep=0)

    def _release(self, *, keep: int) -> bytes:
        cut = len(self._held) - keep
        released = self._held_masked[:cut]
        self._held, self._held_masked = self._held[cut:], self._held_masked[cut:]
        return released


def secrets_of(rules: Sequence[Rule]) -> Secrets:
    """Of all the rules, since a server may show later what it was sent earlier."""
    return Secrets(
        spelling
        for rule in rules
        for name, value in (rule.headers or {}).items()
        if name.lower() not in _PUBLIC_HEADERS and not name.lower().endswith("-version")
        for part in _parts(name.lower(), value.strip().encode())
        if len(part) >= limits.SHORTEST_SECRET
        for spelling in _spellings(part)
    )


def _parts(name: str, value: bytes) -> Iterator[bytes]:
    yield value
    if name == "cookie":
        yield from (pair.partition(b"=")[2].strip(b' "') for pair in value.split(b";"))
        return
    scheme, _, credential = value.partition(b" ")
    yield (credential := credential.strip())
    if scheme.lower() == b"basic":
        try:
            decoded = base64.b64decode(credential + b"==")
        except ValueError:
            return
        user, _, password = decoded.partition(b":")
        yield from (credential.rstrip(b"="), decoded)
        placeholder = password in _PLACEHOLDER_PASSWORDS
        if not placeholder:
            yield password
        if placeholder or len(password) < limits.SHORTEST_SECRET or len(user) >= _TOKEN_AS_USER:
            yield user


def _spellings(secret: bytes) -> set[bytes]:
    """As it is, and as it would stand in a URL or a JSON string."""
    in_json = json.dumps(secret.decode(errors="replace"))[1:-1].encode()
    in_url = quote_from_bytes(secret, safe="").encode()
    return {secret, in_url, in_json, in_json.replace(b"/", b"\\/")}


def _mask(data: bytes, searched: bytes, literals: Iterable[bytes]) -> bytes:
    """Searches the original throughout, so that overlapping secrets are all covered."""
    masked = None
    for literal in literals:
        at = searched.find(literal)
        while at >= 0:
            masked = masked or bytearray(data)
            masked[at : at + len(literal)] = b"*" * len(literal)
            at = searched.find(literal, at + 1)
    return data if masked is None else bytes(masked)
