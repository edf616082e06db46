"""This module looks closely at a tracked file whose name is common among files of credentials.

A `.npmrc` or a `*.pem` may be harmless. But any word can be a password, so no search could show
that. The burden is turned around: the file goes only if each of its values is known to be public,
by its shape or by the name that it is set under.
"""

import re
from collections.abc import Iterable, Iterator

from pinfold.model.units import MIB
from pinfold.workspace.transfer.safety import dummies
from pinfold.workspace.transfer.safety.secrets import SecretFoundError, screened
from pinfold.workspace.transfer.safety.settings import Setting, settings

MAX_BYTES = MIB
_NAME_LENGTH = 200

_PUBLIC_PART = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}(?:CERTIFICATE|REQUEST|PUBLIC KEY|PARAMETERS|CRL)(?: BLOCK)?-----"
    r"[A-Za-z0-9+/=\s]*+-----END [A-Z0-9 ]{1,50}-----"
    r"|(?:^[\w.,:|=+/\[\]-]{1,500} )?(?:ssh-(?:rsa|dss|ed25519)|ecdsa-sha2-nistp\d{3}) "
    r"AAAA[\w+/=]*(?: [\w.-]+@[\w.-]+)?"
    r"|(?:checksum|integrity|certificate(?:-authority)?-data): [\w+/=-]+"
    # What OpenSSL and the bundles of CAs write above a certificate.
    r"|^(?:Certificate:|Bag Attributes)(?:\n[ \t].*)++"
    r"|^(?:# )?(?:[Ii]ssuer|[Ss]ubject|Label|Serial|\w+ Fingerprint)[:=].*"
    r"|^.{1,200}\n={3,}(?=\n-----BEGIN CERT)",
    re.MULTILINE,
)
_SWITCH = re.compile("true|false|yes|no|on|off|null|none|~", re.IGNORECASE)
_PUBLIC_VALUE = re.compile(
    r"[\^*]|-?\d{1,3}"
    r"|[~^v]?\d{1,3}(?:\.\d{1,3}){1,3}(?:/\d{1,2})?"  # A version, or an address.
    r"|[a-z]{2}-[a-z]{4,9}-\d[a-f]?"  # A region.
    r"|(?:~|\.{1,2})/[\w./-]+|arn:aws[\w:/*.-]+"
    # A URL. Some registries take a token in its path, so each long part of that must be words.
    r"|[a-z+]{2,20}://(?:[^\s:/@]*+:[^\s/@]++@)?[\w.:-]++"
    r"(?:/(?>[\w.@%#-]{0,11}(?![^/])|[a-z.@_-]+))*+"
)
_NAME = re.compile(r"[\w.@/*+-]*|--[a-z-]+(?:=\d+)?")
# A setting is known by the last word of its name. These say where or what a secret is.
_ABOUT = (
    "ur[il]|endpoint|file|path|dir|name|arn|type|method|mode|provider|helper|store|length|ttl|day"
    "|version|region"
)
_ABOUT_A_SECRET = re.compile(f"(?:{_ABOUT})s?")
_PUBLIC_NAME = re.compile(
    f"(?:{_ABOUT}|id|user|username|email|owner|author|host|hostname|server|domain|port|registry"
    "|repository|scope|project|namespace|cluster|context|profile|role|group|bucket|zone|location"
    "|env|environment|stage|size|class|tier|sku|count|ami|image|family|engine|kind|format|output"
    "|timeout|linker|level|loglevel|pattern|prefix|strategy|tag|target|runtime|arch|shell|option"
    "|check|required|license|cache|folder|spec|branch|team|in|second|interval)s?"
)
_PROSE_NAME = re.compile("description|title|label|message|summary|comment|note")
_SECRET_WORD = re.compile(
    r"pass|pwd?\b|secret|token|credential|session|cookie|key|auth(?!or)|\bpin\b", re.IGNORECASE
)
_LAST_WORD = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+)(?=(?:\[\])?$)")
_MORE_THAN_PROSE = re.compile(r"=|:(?!//)| / |pass|pwd?\b|secret|log ?in", re.IGNORECASE)
_WORD = re.compile(r"[^\s\"'=:,()<>{}\[\]]{6,200}")
# A word with digits, as people choose, or with a digit and a symbol, as rules for passwords ask.
_LIKE_A_PASSWORD = re.compile(
    r"(?=.*[A-Za-z])(?=.*\d)(?:[A-Za-z\d]{6,}|(?!//)(?=.*[!#$%&*?])[!-~]{8,})", re.ASCII
)
_TERM = re.compile(r"(?:oauth|sha|base|ed|pkcs|fido|argon|[a-z]*error|step|line|title)\d+", re.I)
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,400}")
_NAME_OR_ID = re.compile(r"/*(?:[a-z0-9]{1,17}[/_-]+)+[a-z0-9]{0,17}")
_URL_PASSWORD = re.compile(r"://[^\s:/@]{0,200}:([^\s/@]{1,200})@")


def closely_screened(chunks: Iterable[bytes], *, is_translation: bool) -> Iterator[bytes]:
    """Pass on the content of `chunks` if it is all harmless, or raise as `screened` does.

    A translation sets `password` to a word, so only what does not look like words counts in it.
    """
    content = b""
    for chunk in screened(chunks):
        if len(content := content + chunk) > MAX_BYTES:
            raise SecretFoundError("it is named like credentials, and is too large to search")
    text = content.decode("utf-8-sig", "replace")
    if "\0" in text or text.count("\ufffd") > len(text) / 10:
        raise SecretFoundError("it is named like credentials, and is not UTF-8 text")
    if sign := _sign(_PUBLIC_PART.sub("", re.sub("\r\n?", "\n", text)), is_translation):
        raise SecretFoundError(f"it is named like credentials, and {sign}")
    yield content


def _sign(text: str, is_translation: bool) -> str | None:
    if "PRIVATE KEY" in text:
        return "has the heading of a private key"
    words = (word for word in _LONG_WORD.findall(text) if not _NAME_OR_ID.fullmatch(word))
    if any(map(dummies.looks_random, words)):
        return "holds a random string"
    if not all(map(dummies.is_dummy_password, _URL_PASSWORD.findall(text))):
        return "has a password in a URL"
    found = list(settings(text))
    texts = (each.value if is_translation else f"{each.name} {each.value}" for each in found)
    if any(_is_like_a_password(word) for each in texts for word in _WORD.findall(each)):
        return "holds what looks like a password"
    if is_translation or dummies.is_dummy_password(text.strip()) or all(map(_is_public, found)):
        return None
    return "has a value that may be a password"


def _is_like_a_password(word: str) -> bool:
    return bool(_LIKE_A_PASSWORD.fullmatch(word)) and not (
        _TERM.fullmatch(word) or dummies.is_dummy_password(word)
    )


def _is_public(setting: Setting) -> bool:
    name, value = setting.name[-_NAME_LENGTH:], setting.value
    if setting.is_comment:  # It may be a setting that is switched off.
        return _is_remark(value) or all(
            _is_remark(each.value) if each.is_comment else _is_public(each)
            for each in settings(value)
        )
    if _SWITCH.fullmatch(value) or dummies.is_dummy_password(value):
        return True
    last, is_secret = "".join(_LAST_WORD.findall(name)).lower(), _SECRET_WORD.search(name)
    if is_secret and not _ABOUT_A_SECRET.fullmatch(last):
        return False
    if _PROSE_NAME.fullmatch(last):
        return _is_prose(value)
    is_named = _PUBLIC_NAME.fullmatch(last) and _NAME.fullmatch(value)
    return bool(is_named or _PUBLIC_VALUE.fullmatch(value))


def _is_remark(comment: str) -> bool:
    return comment.startswith(" ") and _is_prose(comment)


def _is_prose(text: str) -> bool:
    return not _MORE_THAN_PROSE.search(text)
