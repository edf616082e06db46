"""Which rule a request falls under, given that the server may read it otherwise than we do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote_to_bytes

import re2  # type: ignore[import-untyped]

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import BrokerError, Request, folded
from pinfold.host.network.broker.paths import normalise
from pinfold.host.network.broker.wire import Pace
from pinfold.model.network import Match, Matcher, PairMatcher, Rule

METHOD_OVERRIDES = frozenset((b"x-http-method-override", b"x-http-method", b"x-method-override"))
PATH_OVERRIDES = frozenset(
    b"x-original-url x-original-uri x-rewrite-url x-forwarded-uri x-forwarded-prefix".split()
)


@dataclass(frozen=True, slots=True)
class Choice:
    rule: Rule | None
    target: bytes
    """To send: the normal form if the choice rested on it."""
    withheld: str | None = None
    """The ambiguous part of the request, if that cost it a secret."""


@lru_cache(maxsize=256)
def compile_regex(text: str) -> Any:
    """Raises ValueError for what RE2 rejects, and for a program past the limits."""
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


async def choose(rules: Sequence[Rule], request: Request, pace: Pace) -> Choice:
    """The first rule that matches.

    A rule that matches only some readings of the request cannot just be skipped, or a later and
    broader one would apply where the policy meant it not to.
    """
    readings = _Readings(request)
    withheld = None
    path_decided = path_restricted = False
    for rule in rules:
        await pace.breathe()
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
    """Every method that some server would take the request to have."""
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
    def __init__(self, request: Request) -> None:
        self._request = request
        self._path, self._mark, self._query = request.target.partition(b"?")

    @property
    def normal_target(self) -> bytes:
        return (self._normal_path or self._path) + self._mark + self._query

    def doubt(self, match: Match) -> str | None:
        """None if no reading matches, "" if all do, and otherwise the part that is in doubt."""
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
        """Servers differ on whether `%2F` and `%3A` are `/` and `:`, so both must match."""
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
