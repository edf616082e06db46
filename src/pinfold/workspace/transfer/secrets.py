"""Finding credentials in a file's content."""

import re
import string
from collections.abc import Iterable, Iterator

_OVERLAP_BYTES = 4096
_BINARY_PROBE_BYTES = 8000
_WORD_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_WORDS = bytes(ord("w") if byte in _WORD_BYTES else ord(" ") for byte in range(256))
_LONG_WORD = b"w" * 20

# A random token has a capital and a digit. A CSS class that starts with `sk-` has not.
_RANDOM = rb"(?=[\w-]{0,200}[A-Z])(?=[\w-]{0,200}\d)"
_TOKENS = {
    "an AWS key": rb"A[KS]IA(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}\b",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{22}",
    "a GitLab token": rb"gl(?:pat|dt|rt|ptt)-[\w-]{20}",
    "a Slack token": rb"xox[abeprs]-\d[\w-]{14}|xapp-\d-[\w-]{14}",
    "a Stripe key": rb"[sr]k_live_[A-Za-z0-9]{16}",
    "a Google key": rb"AIza[\w-]{35}",
    "a registry token": rb"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40}",
    "an API key": rb"sk-" + _RANDOM + rb"[\w-]{20}|sk-[a-z0-9]{32}",
    "a JWT": rb"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,4000}\.[\w-]{10}",
}
_TOKEN = re.compile(b"|".join(b"(%s)" % pattern for pattern in _TOKENS.values()))
# Each starts with plain text, which is quick to look for. A key's header alone is only a mention.
_PHRASES = {
    "a private key": (
        b"PRIVATE KEY",
        re.compile(rb"PRIVATE KEY(?: BLOCK)?-----(?s:.{0,300}?)[A-Za-z0-9+/]{40}"),
    ),
    "a netrc login": (
        b"machine ",
        re.compile(rb"machine +\S{1,255}\s+login +\S{1,255}\s+password +[^\s$<{%]"),
    ),
    "a registry login": (
        b"_auth",
        re.compile(rb"_auth(?<![A-Za-z0-9_]_auth)(?:Token)?=[\w+/=-]{16}"),
    ),
    "a Docker login": (
        b'"auths"',
        re.compile(rb'"auths"(?s:.{0,500}?)"auth"\s*:\s*"[A-Za-z0-9+/]{8}'),
    ),
}


class SecretFoundError(Exception):
    """Its text says what kind, and never holds the secret."""


def screened(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Passes `chunks` on, or raises `SecretFoundError`. Binary files are not searched."""
    tail, binary = b"", None
    for chunk in chunks:
        if binary is None:
            binary = chunk.find(0, 0, _BINARY_PROBE_BYTES) != -1
        if not binary:
            if kind := _find(tail + chunk):
                raise SecretFoundError(f"it holds what looks like {kind}")
            tail = chunk[-_OVERLAP_BYTES:]
        yield chunk


def _find(text: bytes) -> str | None:
    for kind, (phrase, pattern) in _PHRASES.items():
        if phrase in text and pattern.search(text):
            return kind
    # Trying the patterns at every byte takes ten times as long as trying them at long words.
    words = text.translate(_WORDS)
    start = words.find(_LONG_WORD)
    while start != -1:
        if match := _TOKEN.match(text, start):
            return list(_TOKENS)[(match.lastindex or 1) - 1]
        end = words.find(b" ", start)
        start = words.find(_LONG_WORD, end) if end != -1 else -1
    return None
