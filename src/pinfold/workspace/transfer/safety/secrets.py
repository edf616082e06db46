"""This module finds credentials in a file's content, so that the file can be held back."""

import re
from collections.abc import Iterable, Iterator

_OVERLAP_BYTES = 8192
_BINARY_PROBE_BYTES = 8000
_LEAD_BYTES = 10

# A regex is fast only if it starts with a fixed byte, so these clues find candidate positions.
# A clue is skipped if the text lacks the byte paired with it, which is faster still to check.
# Each pattern below must have a clue within `_LEAD_BYTES` of its start, and an `_OPENING`.
_CLUES = [
    (b"_", re.compile(rb"_(?<=[ahpsv][emoprstu]_)[A-Za-z0-9]{16}")),
    (b"_", re.compile(rb"_auth")),
    (b"-", re.compile(rb"-(?<=[abeikprstKY]-)(?=\w[\w-]{14}|----)")),
    (b"I", re.compile(rb"I(?:(?<=A[KS]I)A|(?<=AI)za)")),
    (b"J", re.compile(rb"J(?<=eyJ)")),
    (b"w", re.compile(rb"machine ")),
    (b"{", re.compile(rb'"auths"')),
]
# A token cannot start after a letter or digit, unless that ends an escape such as \n or %20.
_START = rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
# A random token has a capital and a digit. A CSS class that starts with `sk-` seldom has both, and
# its words are short.
_RANDOM = rb"(?=[\w-]{0,200}[A-Z])(?=[\w-]{0,200}\d)"
_TOKENS = {
    "an AWS key": rb"A[KS]IA(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}\b",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{22}",
    "a GitLab token": rb"gl(?:pat|dt|rt|ptt)-[\w-]{20}",
    "a Slack token": rb"xox[abeprs]-\d[\w-]{14}|xapp-\d-[\w-]{14}",
    "a Stripe key": rb"[sr]k_(?:live|test)_[A-Za-z0-9]{16}",
    "a Google key": rb"AIza[\w-]{35}",
    "a registry token": rb"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40}",
    "an API key": (
        rb"sk-%s(?:(?:ant|proj|svcacct|admin)-[\w-]{20}|[\w-]{0,200}?[A-Za-z0-9]{20})" % _RANDOM
        + rb"|sk-(?:\w{1,8}-){0,2}[a-z0-9]{32}"
    ),
    "a JWT": rb"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,4000}\.[\w-]{10}",
    "a netrc login": rb"machine +\S{1,255}\s+login\s+\S{1,255}\s+password[ \t]+[^\s$<{%]",
    "a registry login": rb"(?<![_.(])_auth(?:Token)?(?:=|(?<=Token) = )[\"']?[\w+/=-]{16}",
    "a Docker login": rb'"auths"(?s:.{0,500}?)"auth"\s*:\s*"[A-Za-z0-9+/]{8}',
    # A key's header alone is only a mention.
    "a private key": rb"(?<=PRIVATE )KEY(?: BLOCK)?-----(?s:.{0,300}?)[A-Za-z0-9+/]{40}",
}
_TOKEN = re.compile(_START + b"(?:%s)" % b"|".join(b"(%s)" % each for each in _TOKENS.values()))
_OPENING = re.compile(rb'(?=A[KSI]|g[hil]|x[oa]|[sr]k|npm|pypi|eyJ|mac|_auth|"au|KEY)')
_PLACEHOLDER = re.compile(rb"([xX0])\1{11}$")


class SecretFoundError(Exception):
    """A file holds a credential. The message says what kind, and never quotes it."""


def screened(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pass `chunks` on, or raise `SecretFoundError`. Binary files are not searched."""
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
    for needed, clue in _CLUES:
        for found in clue.finditer(text) if needed in text else ():
            if kind := _kind_at(text, found.start()):
                return kind
    return None


def _kind_at(text: bytes, clue: int) -> str | None:
    for opening in _OPENING.finditer(text, max(clue - _LEAD_BYTES, 0), clue + 8):
        if (match := _TOKEN.match(text, opening.start())) and not _PLACEHOLDER.search(match[0]):
            return list(_TOKENS)[(match.lastindex or 1) - 1]
    return None
