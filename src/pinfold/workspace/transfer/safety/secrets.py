"""This module finds credentials in any file's content, so that the file can be held back."""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from pinfold.workspace.transfer.safety import dummies

_OVERLAP_BYTES = 8192
_BINARY_PROBE_BYTES = 8000
_LEAD_BYTES = 10
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

# A regex is fast only if it starts with a fixed byte, so these clues find candidate positions.
# A clue is skipped if the text lacks the byte paired with it, which is faster still to check.
# Each pattern below must have a clue within `_LEAD_BYTES` of its start, and an `_OPENING`.
_CLUES = [
    (b"_", re.compile(rb"_(?:auth|(?<=[ahpsv][efmoprstu]_)[A-Za-z0-9]{16})")),
    (b"-", re.compile(rb"-(?<=[abeikprstKY]-)(?=[\w-]{15}|----)")),
    (b"I", re.compile(rb"I(?:(?<=A[KS]I)A|(?<=AI)za)")),
    (b"J", re.compile(rb"J(?<=eyJ)")),
    (b"w", re.compile(rb"machine ")),
    (b"{", re.compile(rb'"auths"')),
    (b"@", re.compile(rb"/(?<=:/)/[^\s:/@]{0,64}:[^\s/@]{12}")),
]
# A token cannot start after a letter or digit, unless that ends an escape such as \n or %20.
_START = rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
# A random token has a capital and a digit. A CSS class that starts with `sk-` seldom has both, and
# its words are short.
_RANDOM = rb"(?=[\w-]{0,200}[A-Z])(?=[\w-]{0,200}\d)"
_JWT, _NETRC, _URL, _DOCKER = "a JWT", "a netrc login", "a password in a URL", "a Docker login"
# Each pattern has one group, around the part by which a dummy is told.
_TOKENS = [
    ("an AWS key", rb"A[KS]IA(?![A-Z0-9]{9}EXAMPLE)([A-Z0-9]{16})\b"),
    ("a GitHub token", rb"gh[pousr]_([A-Za-z0-9]{36})"),
    ("a GitHub token", rb"github_pat_(\w{22,200})"),
    ("a GitLab token", rb"gl(?:pat|dt|rt|ptt)-([\w-]{20,200})"),
    ("a Slack token", rb"(?:xox[abeprs]-(?=\d)|xapp-\d-)([\w-]{14,200})"),
    ("a Stripe key", rb"[sr]k_(?:live|test)_([A-Za-z0-9]{16,200})"),
    ("a Google key", rb"AIza([\w-]{35})"),
    ("a Hugging Face token", rb"hf_(?=\w{0,33}[A-Z])([A-Za-z0-9]{34})\b"),
    ("a registry token", rb"npm_([A-Za-z0-9]{36})"),
    ("a registry token", rb"pypi-AgE(?:IcHlwaS5vcmc)?([\w-]{29,200})"),
    ("an API key", rb"sk-%s(?:ant|proj|svcacct|admin)-([\w-]{20,200})" % _RANDOM),
    ("an API key", rb"sk-%s(?=[\w-]{0,200}?[A-Za-z0-9]{20})([\w-]{20,220})" % _RANDOM),
    ("an API key", rb"sk-(?:\w{1,8}-){0,2}([a-z0-9]{32,200})"),
    (_JWT, rb"(eyJ[\w-]{10,2000}\.eyJ[\w-]{10,4000}\.[\w-]{10,200})"),
    (_NETRC, rb"machine +(\S{1,255}\s+login\s+\S{1,255}\s+password[ \t]+\S{1,255})"),
    (_URL, rb"//(?<=://)[^\s:/@]{0,64}:([^\s/@\"'`]{12,200}@[\w.-]{1,255})"),
    ("a registry login", rb"(?<![_.(])_auth(?:Token)?(?:=|(?<=Token) = )[\"']?([\w+/=-]{16,200})"),
    (_DOCKER, rb'("auths"(?s:.{0,500}?)"auth"\s*:\s*"[A-Za-z0-9+/]{8}(?s:.{0,4000}))'),
    # A key's header alone is only a mention.
    ("a private key", rb"(?<=PRIVATE )KEY(?: BLOCK)?-----(?s:.{0,300}?)([A-Za-z0-9+/]{40,200})"),
]
_TOKEN = re.compile(_START + b"(?:%s)" % b"|".join(pattern for _, pattern in _TOKENS))
_OPENING = re.compile(rb'(?=A[KSI]|g[hil]|x[oa]|[sr]k|hf_|npm|pypi|eyJ|mac|_auth|"au|KEY|//)')
_DOCKER_LOGIN = re.compile(r'"auth"\s*:\s*"([A-Za-z0-9+/]+)')
_LASTING_SECRET = re.compile(
    r"(?:(?:refresh|identity)[_-]?token|secret|password)\\?[\"']?\s{0,9}[:=]\s{0,9}\\?[\"']?"
    r"(?!eyJ[\w-]{10,2000}\.eyJ)([\w.~+/-]{12,200})",
    re.IGNORECASE,
)
# What follows a password that is the end of a string in a program.
_END_OF_STRING = re.compile(r"\\[nr].*|[\"'`]+[\])},;.]*$")


class SecretFoundError(Exception):
    """A file holds a credential. The message says what kind, and never quotes it."""


def screened(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pass `chunks` on, or raise `SecretFoundError`. Binary files are not searched."""
    tail, wide, binary = b"", False, None
    for chunk in chunks:
        if binary is None:
            wide = chunk.startswith(_UTF16)
            binary = not wide and chunk.find(0, 0, _BINARY_PROBE_BYTES) != -1
        if not binary:
            text = chunk.replace(b"\0", b"") if wide else chunk  # Tokens are ASCII.
            if kind := _find(tail + text):
                raise SecretFoundError(f"it holds what looks like {kind}")
            tail = text[-_OVERLAP_BYTES:]
        yield chunk


def holds_secret(chunks: Iterable[bytes]) -> bool:
    try:
        deque(screened(chunks), maxlen=0)
    except SecretFoundError:
        return True
    return False


def _find(text: bytes) -> str | None:
    is_saved_login = False
    for kind, value in _candidates(text):
        if not _is_dummy(kind, value):
            return kind
        is_saved_login |= kind in (_JWT, _DOCKER)
    # A saved login outlives its JWT, through the secret with which it gets the next one.
    lasting = _LASTING_SECRET.findall(text.decode("latin-1")) if is_saved_login else ()
    return "a saved login" if any(map(dummies.looks_random, lasting)) else None


def _candidates(text: bytes) -> Iterator[tuple[str, str]]:
    """Yield the kind and the value of whatever has the shape of a credential."""
    for needed, clue in _CLUES:
        for found in clue.finditer(text) if needed in text else ():
            at = found.start()
            for opening in _OPENING.finditer(text, max(at - _LEAD_BYTES, 0), at + 8):
                if (match := _TOKEN.match(text, opening.start())) and (group := match.lastindex):
                    yield _TOKENS[group - 1][0], match[group].decode("latin-1")


def _is_dummy(kind: str, value: str) -> bool:
    if kind == _JWT:
        return dummies.is_dummy_jwt(value)
    if kind == _NETRC:
        host, *_, password = re.split(r"\s+", value, flags=re.ASCII)
        return dummies.is_dummy_login(host, _END_OF_STRING.sub("", password).lstrip("\"'"))
    if kind == _DOCKER:  # One clue stands for all the registries that follow it.
        return all(map(dummies.is_dummy_basic_login, _DOCKER_LOGIN.findall(value)))
    if kind == _URL:
        return not dummies.looks_random(unquote(value.partition("@")[0]))
    return dummies.is_dummy_token(value)
