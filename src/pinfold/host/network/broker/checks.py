"""Whether a rule can be carried out. No message repeats a header, which may be a secret."""

import re
from collections.abc import Mapping, Sequence
from typing import NoReturn
from urllib.parse import urlsplit

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.matching import compile_regex
from pinfold.host.network.broker.messages import HOP_BY_HOP, TOKEN, folded
from pinfold.model.errors import InvalidRequestError
from pinfold.model.network import Match, Matcher, PairMatcher, Reply, Rule

_FRAMING = HOP_BY_HOP | {b"content-length", b"trailer"}
_SET_BY_GATEWAY = frozenset((b"accept-encoding", b"expect", b"range", b"sec-websocket-extensions"))
_VALUE = re.compile(r"[\t\x20-\x7e]*")
_AUTHORITY = re.compile(
    r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?", re.ASCII
)


def check_rule(rule: Rule) -> None:
    """Raises InvalidRequestError, naming the field as the API spells it."""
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
