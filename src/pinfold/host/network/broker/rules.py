"""This module finds the rule that a request falls under, and checks that new rules are usable.

Matching allows for servers that interpret a request differently from the broker.
"""

import re
import string
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NoReturn
from urllib.parse import unquote_to_bytes, urlsplit

import re2  # type: ignore[import-untyped]

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import HOP_BY_HOP, TOKEN, BrokerError, Request, folded
from pinfold.host.network.broker.wire import TimeSlice
from pinfold.model.egress.policy import Match, Matcher, PairMatcher, Reply, Rule
from pinfold.model.errors import InvalidRequestError

METHOD_OVERRIDES = frozenset((b"x-http-method-override", b"x-http-method", b"x-method-override"))
PATH_OVERRIDES = frozenset(
    b"x-original-url x-original-uri x-rewrite-url x-forwarded-uri x-forwarded-prefix".split()
)


@dataclass(frozen=True, slots=True)
class Choice:
    """A choice names the rule that applies to a request, if any, and the target to send."""

    rule: Rule | None
    target: bytes
    """The target to send, which is normalised if the choice depended on the path."""
    withheld: str | None = None
    """The part of the request ("method" or "path") whose ambiguity kept a secret off it."""


@lru_cache(maxsize=256)
def compile_regex(text: str) -> Any:
    """Compile with RE2. Raise ValueError for what it rejects, or a program past the limits."""
    options = re2.Options()
    options.max_mem = limits.REGEX_MEMORY
    options.log_errors = False
    options.never_capture = True
    try:
        regex = re2.compile(text.encode(), options)
    except re2.error as error:
        detail = error.args[0]
        text = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        raise ValueError(text.partition(":")[0]) from None
    if regex.programsize > limits.REGEX_INSTRUCTIONS:
        raise ValueError("pattern too large")
    return regex


async def choose(rules: Sequence[Rule], request: Request, time_slice: TimeSlice) -> Choice:
    """Return the first rule that matches a request.

    A rule that matches only some readings of the request cannot just be skipped, or a later and
    broader one would apply where the policy meant it not to. So the request gets no secret or, if
    the rule replies or forwards, BrokerError is raised.
    """
    readings = _Readings(request)
    withheld = None
    path_decided = path_restricted = False
    for rule in rules:
        await time_slice.yield_if_spent()
        match = rule.match or Match()
        if match.path:
            path_decided = True
            path_restricted |= rule.headers is None
        doubt = readings.doubt(match)
        if doubt is None:
            continue
        if rule.headers is None and doubt:
            raise BrokerError(400, f"the {doubt} is ambiguous, and a network rule depends on it")
        if rule.headers is not None and (doubt or withheld):
            withheld = withheld or doubt
            continue
        return Choice(rule, readings.normal_target if path_decided else request.target)
    return Choice(None, readings.normal_target if path_restricted else request.target, withheld)


def method_readings(request: Request) -> set[bytes]:
    """Return every method that some server would take the request to have."""
    methods = {request.method, request.method.upper()}
    for name, value in request.headers:
        if folded(name) in METHOD_OVERRIDES:
            methods.update(item.strip().upper() for item in value.split(b","))
    query = request.target.partition(b"?")[2]
    if b"method" in unquote_to_bytes(query).lower():
        for name, value in _parameters(query.replace(b";", b"&")):
            # PHP turns the dot into an underscore; Google's APIs take `$httpMethod`.
            if name.strip().lower() in (b"_method", b".method", b"$httpmethod"):
                methods.add(value.strip().upper())
    return methods


class _Readings:
    """Works out the ways in which different servers could read one request."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._path, self._mark, self._query = request.target.partition(b"?")

    @property
    def normal_target(self) -> bytes:
        return (self._normal_path or self._path) + self._mark + self._query

    def doubt(self, match: Match) -> str | None:
        """Return None if no reading matches, "" if all do, or else the part that is in doubt."""
        methods = {True}
        if match.methods:
            methods = {method.decode("latin-1") in match.methods for method in self._methods}
        paths = self._path_verdicts(match.path) if match.path else {True}
        if True not in methods or True not in paths:
            return None
        if not all(_any_pair(pair, self._parameters) for pair in match.query):
            return None
        if not all(_any_pair(pair, self._headers, fold=True) for pair in match.headers):
            return None
        return "method" if False in methods else "path" if False in paths else ""

    def _path_verdicts(self, matcher: Matcher) -> set[bool]:
        """Match the path raw and decoded: servers differ on whether `%2F` and `%3A` are special."""
        path = self._normal_path
        if path is None or any(folded(name) in PATH_OVERRIDES for name, _ in self._headers):
            return {True, False}
        decoded = unquote_to_bytes(path)
        if matcher.kind == "regex":
            return {_matches(matcher, path), _matches(matcher, decoded)}
        text = matcher.text.encode()
        return {_compare(matcher, text, path), _compare(matcher, unquote_to_bytes(text), decoded)}

    @cached_property
    def _normal_path(self) -> bytes | None:
        return normalise(self._path)

    @cached_property
    def _methods(self) -> set[bytes]:
        return method_readings(self._request)

    @cached_property
    def _parameters(self) -> list[tuple[bytes, bytes]]:
        return _parameters(self._query)

    @cached_property
    def _headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.lower(), value) for name, value in self._request.headers]


def _parameters(query: bytes) -> list[tuple[bytes, bytes]]:
    items = [item for item in query.replace(b"+", b" ").split(b"&") if item]
    if len(items) > limits.PARAMETER_COUNT:
        raise BrokerError(414, f"the query has more than {limits.PARAMETER_COUNT} parameters")
    pairs = (item.partition(b"=") for item in items)
    return [(unquote_to_bytes(name), unquote_to_bytes(value)) for name, _, value in pairs]


def _any_pair(
    wanted: PairMatcher, pairs: Iterable[tuple[bytes, bytes]], *, fold: bool = False
) -> bool:
    key = wanted.key
    if key and fold:
        key = Matcher(key.kind, f"(?i){key.text}" if key.kind == "regex" else key.text.lower())
    return any(_matches(key, name) and _matches(wanted.value, value) for name, value in pairs)


def _matches(matcher: Matcher | None, subject: bytes) -> bool:
    if matcher is None:
        return True
    if matcher.kind == "regex":
        return compile_regex(matcher.text).search(subject) is not None
    return _compare(matcher, matcher.text.encode(), subject)


def _compare(matcher: Matcher, text: bytes, subject: bytes) -> bool:
    return subject == text if matcher.kind == "exact" else subject.startswith(text)


_UNRESERVED = frozenset((string.ascii_letters + string.digits + "-._~").encode())
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")
_BROKEN_ESCAPE = re.compile(rb"%(?![0-9A-Fa-f]{2})")
_DISPUTED = re.compile(
    r"""
      [\x00-\x1f\x7f?\#]     # ends the path early in a server that decodes before it splits
    | [\\;]                  # a separator on Windows; a parameter that Java servers cut off
    | %(?:[0-9A-Fa-f]{2}|u)  # changes again if decoded twice
    | //                     # merged by some servers only
    """,
    re.VERBOSE,
)
_DOTS = re.compile(r"/[. ]+(?:/|\Z)")


def normalise(path: bytes) -> bytes | None:
    """Return the one spelling of a path to match and send, or None if it is ambiguous.

    That is RFC 3986's normal form. A path is ambiguous if servers would disagree on what it names.
    """
    if not path.startswith(b"/") or _BROKEN_ESCAPE.search(path):
        return None
    path = _ESCAPE.sub(_normal_escape, path)
    if _disputed(path, _DISPUTED):
        return None
    path = _remove_dot_segments(path)
    # Any dots that remain hide behind an escaped slash, a space or a look-alike character.
    return None if _disputed(path, _DOTS) else path


def _normal_escape(escape: re.Match[bytes]) -> bytes:
    byte = int(escape[1], 16)
    return bytes([byte]) if byte in _UNRESERVED else escape[0].upper()


def _disputed(path: bytes, pattern: re.Pattern[str]) -> bool:
    try:
        text = unquote_to_bytes(path).decode()
    except UnicodeDecodeError:  # Such as the overlong %C0%AE, which lax decoders read as a dot.
        return True
    return bool(pattern.search(text) or pattern.search(unicodedata.normalize("NFKC", text)))


def _remove_dot_segments(path: bytes) -> bytes:
    segments = path.split(b"/")[1:]
    kept: list[bytes] = []
    for segment in segments:
        if segment == b"..":
            del kept[-1:]
        elif segment != b".":
            kept.append(segment)
    if segments[-1] in (b".", b".."):
        kept.append(b"")
    return b"/" + b"/".join(kept)


_FRAMING = HOP_BY_HOP | {b"content-length", b"trailer"}
_SET_BY_GATEWAY = frozenset((b"accept-encoding", b"expect", b"range", b"sec-websocket-extensions"))
_VALUE = re.compile(r"[\t\x20-\x7e]*")
_AUTHORITY = re.compile(
    r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?", re.ASCII
)


def check_rule(rule: Rule) -> None:
    """Raise InvalidRequestError for an unusable rule, naming the field but no header's value."""
    if sum(action is not None for action in (rule.headers, rule.forward_url, rule.reply)) != 1:
        raise InvalidRequestError(
            "A rule needs exactly one of `transform`, `forwardURL` and `response`."
        )
    if rule.match is not None:
        _check_match(rule.match)
    if rule.headers is not None:
        _check_headers("transform.headers", rule.headers, _FRAMING | _SET_BY_GATEWAY)
    if rule.forward_url is not None:
        _check_url(rule.forward_url)
    if rule.reply is not None:
        _check_reply(rule.reply)


def _reject(field: str, problem: str) -> NoReturn:
    raise InvalidRequestError(f"`{field}` {problem}.") from None


def _check_match(match: Match) -> None:
    _check_matcher("match.path", match.path)
    if match.path and match.path.kind != "regex" and match.path.text[:1] not in ("/", ""):
        _reject("match.path", "must start with a slash")
    if len(match.methods) > limits.RULE_MATCHERS:
        _reject("match.method", f"may list at most {limits.RULE_MATCHERS} methods")
    if not all(_is_token(method) for method in match.methods):
        _reject("match.method", "must list HTTP methods, such as GET")
    _check_pairs("match.queryString", match.query)
    _check_pairs("match.headers", match.headers)


def _check_pairs(field: str, pairs: Sequence[PairMatcher]) -> None:
    if len(pairs) > limits.RULE_MATCHERS:
        _reject(field, f"may have at most {limits.RULE_MATCHERS} entries")
    for index, pair in enumerate(pairs):
        _check_matcher(f"{field}[{index}].key", pair.key)
        _check_matcher(f"{field}[{index}].value", pair.value)


def _check_matcher(field: str, matcher: Matcher | None) -> None:
    if matcher is None:
        return
    _check_text(field, matcher.text, limits.RULE_TEXT)
    if matcher.kind == "regex":
        try:
            compile_regex(matcher.text)
        except ValueError as error:
            _reject(f"{field}.regex", f"is not a usable RE2 expression: {error}")


def _check_headers(field: str, headers: Mapping[str, str], barred: frozenset[bytes]) -> None:
    if len(headers) > limits.RULE_HEADERS:
        _reject(field, f"may have at most {limits.RULE_HEADERS} headers")
    seen = set()
    for name, value in headers.items():
        if not _is_token(name):  # Not quoted: it may be a whole `Name: secret` line.
            _reject(field, "has a name that is not a valid header name")
        key = folded(name.encode())
        if key in barred:
            _reject(f"{field}.{name}", "cannot be set, because the gateway manages that header")
        if key in seen:
            _reject(f"{field}.{name}", "is given twice")
        seen.add(key)
        _check_value(f"{field}.{name}", value)
        if key == b"host" and not _AUTHORITY.fullmatch(value):
            _reject(f"{field}.{name}", "must be a host name, with or without a port")
    if sum(len(name) + len(value) for name, value in headers.items()) > limits.RULE_HEADERS_SIZE:
        _reject(field, f"may total at most {limits.RULE_HEADERS_SIZE} bytes")


def _check_value(field: str, value: str) -> None:
    if not _VALUE.fullmatch(value):
        _reject(field, "must be printable ASCII, with no line break even at its end")
    _check_text(field, value, limits.RULE_HEADER_VALUE)


def _check_url(text: str) -> None:
    _check_text("forwardURL", text, limits.RULE_TEXT)
    try:
        url = urlsplit(text)
        port = url.port
    except ValueError:
        _reject("forwardURL", "is not a valid URL")
    if "@" in url.netloc or "?" in text or "#" in text:
        _reject("forwardURL", "must have no user name, password, query or fragment")
    if url.scheme not in ("http", "https") or not _AUTHORITY.fullmatch(url.netloc) or port == 0:
        _reject("forwardURL", "must be an http or https URL with a host")
    if not re.fullmatch(r"[!-~]+", text):
        _reject("forwardURL", "must be ASCII without spaces: percent-encode the rest")


def _check_reply(reply: Reply) -> None:
    if not 200 <= reply.status <= 599:
        _reject("response.statusCode", "must be from 200 to 599")
    _check_headers("response.headers", reply.headers, _FRAMING)
    _check_text("response.body", reply.body, limits.REPLY_SIZE)
    if reply.body and reply.status in (204, 205, 304):
        _reject("response.body", f"is not allowed with status {reply.status}")
    if reply.body and not reply.content_type:
        _reject("response.contentType", "is required with a body")
    _check_value("response.contentType", reply.content_type or "")


def _check_text(field: str, text: str, limit: int) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        _reject(field, "is not valid Unicode")
    if size > limit:
        _reject(field, f"may be at most {limit} bytes long")


def _is_token(text: str) -> bool:
    short = text.isascii() and len(text) <= limits.RULE_HEADER_NAME
    return short and TOKEN.fullmatch(text.encode()) is not None
