"""This module looks closely at a tracked file whose name is common among files of credentials.

A `.npmrc` or a `*.pem` may be harmless. But the name is a reason to count what would be too weak a
sign in any other file, such as a plain password, or content that cannot be searched.
"""

import re
from collections.abc import Iterable, Iterator

from pinfold.model.units import MIB
from pinfold.workspace.transfer.safety import dummies
from pinfold.workspace.transfer.safety.secrets import SecretFoundError, screened

MAX_BYTES = MIB

_PUBLIC = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}(?:CERTIFICATE|REQUEST|PUBLIC KEY|PARAMETERS|CRL)(?: BLOCK)?-----"
    r"[A-Za-z0-9+/=\s]*+-----END [A-Z0-9 ]{1,50}-----"
    r"|(?:ssh-(?:rsa|dss|ed25519)|ecdsa-sha2-nistp\d{3}) AAAA\S*"
    r"|(?:checksum|integrity|certificate(?:-authority)?-data)\"?: \S+"
)
# The rest is a lookahead, so that one setting cannot hide another on the same line.
_SETTING = re.compile(
    r"(?:pass|pwd?(?![a-z])|secret|token|credential|bearer|auth(?!or(?!iz))"
    r"|(?:api|access|private|account|master|licen[cs]e|encryption|signing|client|app)[_-]?key)"
    r"(?=(?P<suffix>[\w-]{0,40})[\"']?"
    r"(?:(?:\s{0,80}[:=]\s{0,80}(?:\[\s{0,80}|\{\s{0,80}\"[\w-]{1,63}\.[\w.-]{1,200}\":\s?)?|[ ])"
    r"(?P<quote>[\"'])(?P<quoted>.{0,200}?)(?:(?P=quote)|$)"
    r"|[ \t]{0,80}[:=][ \t]{0,80}(?P<plain>[^\s\"'\[{].{0,200})"
    r"|>(?P<element>[^<\s][^<]{0,200})</))",
    re.IGNORECASE | re.MULTILINE,
)
_ABOUT_A_SECRET = re.compile(
    r"(ur[il]|endpoint|file|path|name|arn|type|method|mode|provider|helper|store|length|ttl|days"
    r"|version|label|title)s?$",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"\$\{\w{1,100}:?-?\}")
_NO_VALUE = re.compile("true|false|yes|no|null|none|~", re.IGNORECASE)
_SENTENCE = re.compile(r"[A-Z][a-z']*(,? [A-Za-z'-]+)+[.?!]?")
_URL_LOGIN = re.compile(r"://[^\s:/@]{0,200}:([^\s/@]{1,200})@([\w.-]*)")
# A whole value with a letter, a digit and a symbol, as rules for passwords ask. It is no URL.
_LIKE_A_PASSWORD = re.compile(
    r"(?<![^\s\"'=])(?![^\s\"']{0,64}//)"
    + "".join(rf"(?=[^\s\"']{{0,64}}[{kind}])" for kind in ("!#$%&*?", "0-9", "A-Za-z"))
    + r"[^\s\"']{8,64}(?![^\s\"'])"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,400}")
_NAME_OR_ID = re.compile(r"/*(?:[a-z0-9]{1,17}[/_-]+)+[a-z0-9]{0,17}")
_STRUCTURE = re.compile(
    r"\A#!|\A\s*[\[{]|^[ \t]*[\w\"@/.:-]{1,200}(?: *=[^=\n]|:\s| \S)", re.MULTILINE
)
_COMMENT = re.compile(r"^[ \t]*[#;](?:\s.*)?$", re.MULTILINE)


def closely_screened(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Pass on the content of `chunks` if it shows no sign of a secret, or raise as `screened`."""
    content = b""
    for chunk in screened(chunks):
        if len(content := content + chunk) > MAX_BYTES:
            raise SecretFoundError("it is named like credentials, and is too large to search")
    text = content.decode("utf-8-sig", "replace")
    if "\0" in text or text.count("\ufffd") > len(text) / 10:
        raise SecretFoundError("it is named like credentials, and is not UTF-8 text")
    if sign := _sign(re.sub("\r\n?", "\n", text)):
        raise SecretFoundError(f"it is named like credentials, and {sign}")
    yield content


def _sign(text: str) -> str | None:
    text, public_parts = _PUBLIC.subn("", _VARIABLE.sub("${}", text))
    if "PRIVATE KEY" in text:
        return "has the heading of a private key"
    if any(map(_sets_a_secret, _SETTING.finditer(text))):
        return "sets a password, token or key"
    if not all(dummies.is_dummy_login(host, word) for word, host in _URL_LOGIN.findall(text)):
        return "has a password in a URL"
    words = (word for word in _LONG_WORD.findall(text) if not _NAME_OR_ID.fullmatch(word))
    if any(map(dummies.looks_random, words)):
        return "holds a random string"
    if not all(map(dummies.is_dummy_password, _LIKE_A_PASSWORD.findall(text))):
        return "holds what looks like a password"
    rest = _COMMENT.sub("", text).strip()
    if not (public_parts or _STRUCTURE.search(rest) or dummies.is_dummy_password(rest)):
        return "holds a bare value"
    return None


def _sets_a_secret(setting: re.Match[str]) -> bool:
    value = (setting["quoted"] or setting["plain"] or setting["element"] or "").strip()
    return not (
        _ABOUT_A_SECRET.search(setting["suffix"])
        or _NO_VALUE.fullmatch(value.rstrip(",} "))
        or _SENTENCE.fullmatch(value)
        or dummies.is_dummy_password(value)
    )
