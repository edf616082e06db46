"""This module tells a value that someone made up for a test or a manual from a real credential.

Only what is obvious counts as made up. Any doubt leaves the value a secret.
"""

import base64
import hmac
import json
import re
import time
from itertools import groupby, pairwise, product

_MARKS = "example|sample|dummy|fake|mock|test(?:ing)?|placeholder|redacted|invalid|your|change_?me"
_FILLERS = (
    "pass(?:word|wd|phrase)?|secret|token|key|api|access|auth|user(?:name)?|here|goes|not|real|"
    "replace|change|insert|enter|this|value|some|wrong|todo|foo|bar|baz"
)
_MARK = re.compile(_MARKS, re.IGNORECASE)
_STOCK_WORD = re.compile(f"{_MARKS}|{_FILLERS}", re.IGNORECASE)
_STOCK_OR_SHORT_WORD = re.compile(f"{_MARKS}|{_FILLERS}|my|me|the|pwd?|[-_. ]", re.IGNORECASE)
_WORD = re.compile("[A-Z](?=[a-z]?[aeiou])[a-z]{3,}")
_WORDING = re.compile("(?:[A-Z][a-z]{2,}){2,}|(?<![^-_])(?:[a-z]{2,12}|[A-Z]{2,12})(?![^-_])")
_PHRASE = re.compile(f"(?:{_MARKS}|insert)(?:[-_ ][a-z]{{1,12}})+", re.IGNORECASE)
_REFERENCE = re.compile(
    r"(?:[$#{]\{|\$\(|<%).*|\{[\w.]*\}|<[\w -]*>|<[A-Za-z_-]+|%\w+%|%(?:\(\w+\))?s|@\w+@"
    # `$unshine` is no variable.
    rf"|\$(?:\d|(?=\w*?(?i:_|{_FILLERS}|pat|pw))(?:[A-Z_][A-Z\d_]*|[a-z_]+))"
)
_DEFAULT = re.compile(r"\$\{\w+(?::?[-=]|:(?!\?))([^}]*)")
_RESERVED_HOST = re.compile(r"(?:^|\.)(?:example(?:\.(?:com|org|net))?|invalid)$")
_STOCK_SIGNING_KEYS = (b"secret", b"your-256-bit-secret", b"a-string-secret-at-least-256-bits-long")
_MOST_SURPRISES = 10


def is_dummy_token(body: str) -> bool:
    """Tell whether the part of a token that should be random is mostly words and plain runs.

    What is left is counted, so that the word `test` in a real token is not enough.
    """
    rest = _STOCK_WORD.sub("", body)
    if _MARK.search(body):
        rest = _WORDING.sub("", rest)
    return _surprises(re.sub("[-_]", "", rest)) <= min(len(body) * 0.4, _MOST_SURPRISES)


def is_dummy_password(value: str) -> bool:
    """Tell whether a value is a variable, a phrase such as `your-key`, or stock words and a run."""
    if default := _DEFAULT.match(value):
        value = default[1]
    if _REFERENCE.fullmatch(value) or _PHRASE.fullmatch(value.strip("[]")):
        return True
    return _surprises(_STOCK_OR_SHORT_WORD.sub("", value)) <= 1


def is_dummy_login(host: str, password: str) -> bool:
    """Tell whether a login is made up. At a host such as example.com, only a random one is not."""
    if _RESERVED_HOST.search(host.lower()):
        return not looks_random(password)
    return is_dummy_password(password)


def is_dummy_basic_login(encoded: str) -> bool:
    """Tell whether `USER:PASSWORD` in base64 has a made-up password."""
    try:
        _, colon, password = base64.b64decode(f"{encoded}==").decode().partition(":")
    except ValueError:
        colon = password = ""
    # With no password, the login is a token in the name's place, or in a field beside it.
    return bool(password) and is_dummy_password(password) if colon else is_dummy_token(encoded)


def is_dummy_jwt(token: str) -> bool:
    """Tell whether a JWT opens nothing: it has expired, or has a made-up or textbook signature."""
    signed, _, signature = token.rpartition(".")
    for key, digest in product(_STOCK_SIGNING_KEYS, ("sha256", "sha384", "sha512")):
        expected = base64.urlsafe_b64encode(hmac.digest(key, signed.encode(), digest))
        if signature == expected.decode().rstrip("="):
            return True
    try:
        expiry = json.loads(base64.urlsafe_b64decode(signed.partition(".")[2] + "==")).get("exp")
    except (ValueError, RecursionError):
        expiry = None
    # Some issuers write 0 for a token that never expires.
    has_expired = isinstance(expiry, int | float) and 0 < expiry < time.time()
    return has_expired or is_dummy_token(signature)


def looks_random(value: str) -> bool:
    """Tell whether a value is long, and shifts between digits and cases as words do not."""
    letters = re.sub(r"[^A-Za-z0-9]", "", value)
    kinds = groupby(letters, lambda letter: (letter.isdigit(), letter.isupper()))
    shifts = sum(1 for _ in kinds) - 2 * len(_WORD.findall(letters))
    # A name of several parts, such as a path, shifts now and then by itself.
    usual = 3 if value.isalnum() else max(len(letters) / 5, 3)
    if len(value) < 12 or shifts <= usual:
        return False
    return not (_REFERENCE.fullmatch(value) or is_dummy_token(value))


def _surprises(text: str) -> int:
    """Count the characters that do not go on with a run such as `xxx`, `7890` or `a1b2c3`."""
    codes = [-9, -9, *map(ord, text.replace("890", "89"))]
    return sum(
        code - last not in (0, 1) and code - earlier != 1
        for (earlier, last), code in zip(pairwise(codes), codes[2:], strict=False)
    )
