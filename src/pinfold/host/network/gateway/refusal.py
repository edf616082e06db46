"""Why a connection goes no further, and how each protocol is told."""

import struct
from typing import Literal

from pinfold.host.network.gateway.sniff import Kind

_TLS_ACCESS_DENIED, _TLS_INTERNAL_ERROR = 49, 80
_SSH_DISCONNECT, _SSH_HOST_NOT_ALLOWED = 1, 1


class RefusedError(OSError):
    """The text is for the sandbox. `address` is for the log alone."""

    def __init__(
        self,
        verdict: Literal["denied", "blocked", "failed"],
        rule: str,
        reason: str,
        address: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.verdict = verdict
        self.rule = rule
        self.address = address


def farewell(kind: Kind, refusal: RefusedError) -> bytes:
    """Empty where the protocol is unknown, and a reset must do."""
    failed = refusal.verdict == "failed"
    reason = f"Pinfold: {refusal}".encode()
    match kind:
        case "http":
            return _http(b"502 Bad Gateway" if failed else b"403 Forbidden", reason + b"\n")
        case "tls" | "postgres-tls" | "bad-tls":
            return b"\x15\x03\x03\x00\x02\x02%c" % (
                _TLS_INTERNAL_ERROR if failed else _TLS_ACCESS_DENIED
            )
        case "ssh":
            return _ssh(reason)
        case "postgres":
            fields = b"SFATAL\0C08004\0M%s\0\0" % reason
            return b"E" + struct.pack("!I", 4 + len(fields)) + fields
    return b""


def _http(status: bytes, body: bytes) -> bytes:
    return (
        b"HTTP/1.1 %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"
        b"Connection: close\r\n\r\n%s" % (status, len(body), body)
    )


def _ssh(reason: bytes) -> bytes:
    """OpenSSH shows a line before the banner only with -v, but always shows a disconnection."""
    payload = struct.pack("!BII", _SSH_DISCONNECT, _SSH_HOST_NOT_ALLOWED, len(reason))
    payload += reason + bytes(4)
    padding = 4 + -(len(payload) + 9) % 8
    packet = struct.pack("!IB", 1 + len(payload) + padding, padding) + payload + bytes(padding)
    return reason + b"\r\nSSH-2.0-Pinfold\r\n" + packet
