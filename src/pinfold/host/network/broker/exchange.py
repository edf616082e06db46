"""Checks each request and matches it to a rule, then answers it or sends it to a server."""

import functools
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from hpack import NeverIndexedHeaderTuple

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.access_tokens import AccessTokens
from pinfold.host.network.broker.keys import Signer
from pinfold.host.network.broker.lfs import Tickets, Transfer
from pinfold.host.network.broker.messages import (
    TOKEN,
    Body,
    BrokerError,
    FixedBody,
    Handler,
    Headers,
    Origin,
    Request,
    Response,
    end_to_end,
    folded,
    tokens,
    values,
    well_formed,
    without,
)
from pinfold.host.network.broker.redaction import Secrets, secrets_of
from pinfold.host.network.broker.responses import send_redacted
from pinfold.host.network.broker.rules import (
    METHOD_OVERRIDES,
    PATH_OVERRIDES,
    choose,
    method_readings,
    normalise,
)
from pinfold.host.network.broker.upstream import Dial, Upstream
from pinfold.host.network.broker.wire import Meter, TimeSlice
from pinfold.host.network.buffers import ConnectionAccount
from pinfold.host.network.settings import AccessToken
from pinfold.model.egress.policy import Reply, Rule

# With these headers a front end may hand the request, secret and all, to another of its tenants.
_HOST_OVERRIDES = frozenset(
    b"forwarded x-forwarded-host x-forwarded-server x-host x-http-host-override "
    b"x-original-host".split()
)
_NEVER_TRAILERS = (
    METHOD_OVERRIDES | PATH_OVERRIDES | _HOST_OVERRIDES | {b"host", b"content-length", b"range"}
)
_FORWARDING_PREFIXES = (b"vercel-forwarded-", b"vercel-sandbox-")

RulesFor = Callable[[str], Sequence[Rule]]
"""Returns the policy's rules for a host, or raises OSError if the policy does not allow it."""


@dataclass(eq=False, repr=False)
class Exchanges:
    """Handles the requests of one client connection, and owns its connections to servers."""

    _origin: Origin
    _rules: Sequence[Rule]
    _rules_for: RulesFor
    _dial: Dial
    _account: ConnectionAccount
    _meter: Meter
    _signer: Signer
    _ticket_key: str
    _extra_ca_pem: str
    _tokens: AccessTokens

    def __post_init__(self) -> None:
        self._upstreams: dict[Origin, Upstream] = {}
        self._lfs_origins: set[Origin] = set()
        self._time_slice = TimeSlice(self._account.client.busy_connections)
        self._fixed_secrets = secrets_of(self._rules)
        self._subscriptions = {rule.subscription for rule in self._rules if rule.subscription}
        self._tickets = Tickets(self._ticket_key, self._origin, self._rules, self._account)

    @asynccontextmanager
    async def handle(self, request: Request) -> AsyncIterator[Response]:
        request = admit(request, self._origin)
        rules = self._rules
        if transfer := self._tickets.redeem(request):
            # Whoever can shape a reply of this origin chooses the URL, so it is checked as well.
            request = admit(transfer.aim(request), transfer.origin)
            rules = self._rules_of(transfer.origin)
        choice = await choose(rules, request, self._time_slice)
        request.target = choice.target
        rule = choice.rule or Rule()
        if rule.reply:
            self._meter.note(f"answered by a rule with status {rule.reply.status}")
            yield _reply(rule.reply)
            return
        if rule.forward_url:
            origin = transfer.origin if transfer else self._origin
            exchange = self._forward(origin, request, rule.forward_url)
        elif transfer:
            exchange = self._transfer(transfer, request, rule.headers or {})
        elif rule.subscription:
            exchange = self._tokens.send(
                rule.subscription, self._origin.host, request, self._as, self._meter.note
            )
        elif rule.headers:
            send = functools.partial(self._tickets.issuing, self._upstream(self._origin))
            exchange = _redacted(
                send, self._inject(self._origin, request, rule.headers), self._secrets
            )
        else:
            exchange = _redacted(
                self._upstream(self._origin), _with_headers(request, []), self._secrets
            )
        async with exchange as response:
            if choice.withheld:
                notice = f"no credentials were added, because the {choice.withheld} is ambiguous"
                self._meter.note(notice)
                response.headers.append((b"Pinfold-Notice", notice.encode()))
            yield response

    def abort(self) -> None:
        for upstream in self._upstreams.values():
            upstream.abort()

    @property
    def _secrets(self) -> Secrets:
        """The secrets to mask, which include each subscription's present token."""
        tokens = [token for key in self._subscriptions if (token := self._tokens.get(key))]
        if not tokens:
            return self._fixed_secrets
        return secrets_of([*self._rules, *(Rule(None, _bearer(token)) for token in tokens)])

    def _as(self, token: AccessToken) -> Handler:
        """Return what sends a request with a subscription's token, and with no other key."""

        def send(request: Request) -> AbstractAsyncContextManager[Response]:
            request.headers = without(request.headers, (b"x-api-key",))
            request = self._inject(self._origin, request, {**token.headers, **_bearer(token)})
            sent = secrets_of([Rule(None, _bearer(token))])
            secrets = Secrets(self._secrets.literals | sent.literals)
            return _redacted(self._upstream(self._origin), request, secrets)

        return send

    def _rules_of(self, origin: Origin) -> Sequence[Rule]:
        """Return the rules for a host that a forge has named, which the policy must allow too."""
        if origin == self._origin:
            return self._rules
        if len(self._lfs_origins | {origin}) > limits.LFS_ORIGINS:
            raise BrokerError(403, f"Git LFS may use {limits.LFS_ORIGINS} hosts on one connection")
        self._lfs_origins.add(origin)
        try:
            rules = self._rules_for(origin.host)
        except OSError as refusal:
            raise BrokerError(403, str(refusal)) from None
        return [rule for rule in rules if rule.tls_port in (None, origin.port)]

    def _transfer(
        self, transfer: Transfer, request: Request, headers: dict[str, str]
    ) -> AbstractAsyncContextManager[Response]:
        """Send a Git LFS transfer with the forge's token, beside the other headers of its rule."""
        headers = {name: headers[name] for name in headers if name.lower() != "authorization"}
        headers["Authorization"] = transfer.authorization
        secrets = secrets_of([*self._rules, *self._rules_of(transfer.origin), Rule(None, headers)])
        request = self._inject(transfer.origin, request, headers)
        return _redacted(self._upstream(transfer.origin), request, secrets)

    def _inject(self, origin: Origin, request: Request, headers: dict[str, str]) -> Request:
        if not origin.tls:
            raise BrokerError(
                403, f"credentials for {origin.host} are added only over TLS: use https://"
            )
        self._meter.note(f"set {', '.join(headers)}")
        request.headers = without(request.headers, _HOST_OVERRIDES)
        added = [(name.encode(), value.strip().encode()) for name, value in headers.items()]
        return _with_headers(request, added)

    def _forward(
        self, origin: Origin, request: Request, url: str
    ) -> AbstractAsyncContextManager[Response]:
        parts = urlsplit(url)
        tls = parts.scheme == "https"
        proxy = Origin(parts.hostname or "", parts.port or (443 if tls else 80), tls)
        path, mark, query = request.target.partition(b"?")
        if prefix := parts.path.rstrip("/").encode():
            normal = normalise(path)
            if normal is None:
                raise BrokerError(400, "the path is ambiguous, and could leave the proxy's own")
            path = normal
        token = self._signer.token(url)
        added = [
            (b"Host", parts.netloc.encode()),
            (b"vercel-forwarded-host", origin.host.encode()),
            (b"vercel-forwarded-scheme", origin.scheme),
            (b"vercel-forwarded-port", b"%d" % origin.port),
            (b"vercel-forwarded-path", path + mark + query),
            (b"vercel-sandbox-oidc-token", token),
        ]
        self._meter.note(f"forwarded to {proxy}")
        request.target = prefix + path + mark + query
        request.headers = _unforged(without(request.headers, _HOST_OVERRIDES))
        # With the token's signature the sandbox could call the proxy with headers of its own.
        secrets = Secrets([*self._secrets.literals, token.rpartition(b".")[2]])
        return _redacted(self._upstream(proxy), _with_headers(request, added), secrets)

    def _upstream(self, origin: Origin) -> Handler:
        if origin not in self._upstreams:
            self._upstreams[origin] = Upstream(
                origin, self._dial, self._account, self._extra_ca_pem
            )
        return self._upstreams[origin].exchange


def _bearer(token: AccessToken) -> dict[str, str]:
    return {"Authorization": f"Bearer {token.secret}"}


def _redacted(
    send: Handler, request: Request, secrets: Secrets
) -> AbstractAsyncContextManager[Response]:
    return send_redacted(send, request, secrets) if secrets else send(request)


class _FilteredTrailers:
    """Strips a request's body of trailers that a server might merge into the checked headers."""

    def __init__(self, body: Body, barred: frozenset[bytes]) -> None:
        self._body = body
        self._barred = barred

    @property
    def trailers(self) -> Headers:
        return _unforged(without(self._body.trailers, self._barred))

    async def read(self) -> bytes:
        return await self._body.read()


def _with_headers(request: Request, added: Headers) -> Request:
    names = {folded(name) for name, _ in added}
    # Added headers stay out of HPACK's table, where a guess's size would show if it was right.
    headers = without(request.headers, names) + [NeverIndexedHeaderTuple(*item) for item in added]
    body = request.body and _FilteredTrailers(request.body, _NEVER_TRAILERS | names)
    return replace(request, headers=headers, body=body)


def _unforged(headers: Headers) -> Headers:
    return [item for item in headers if not folded(item[0]).startswith(_FORWARDING_PREFIXES)]


def _reply(reply: Reply) -> Response:
    body = reply.body.encode()
    headers = [(name.encode(), value.strip().encode()) for name, value in reply.headers.items()]
    if reply.content_type:
        headers = without(headers, (b"content-type",))
        headers.append((b"Content-Type", reply.content_type.strip().encode()))
    if reply.status not in (204, 304):
        headers.append((b"Content-Length", b"%d" % len(body)))
    return Response(reply.status, headers, FixedBody(body) if body else None)


_TARGET = re.compile(rb"[\x21\x22\x24-\x7e]+")
_ABSOLUTE = re.compile(rb"(https?)://([^/?]*)(.*)", re.IGNORECASE)
_HOST_AND_PORT = re.compile(rb"(\[[^\]]*\]|[^:]*?)\.?(?::([0-9]{1,5}))?")


def admit(request: Request, origin: Origin) -> Request:
    """Refuse a request that is malformed or for another host, whatever the rules say.

    The result has one `Host` and no hop-by-hop header. The client's `Connection` header is thus
    applied before any secret is added.
    """
    if len(request.headers) > limits.HEADER_COUNT:
        raise BrokerError(431, f"the request has more than {limits.HEADER_COUNT} headers")
    if not TOKEN.fullmatch(request.method) or not well_formed(request.headers):
        raise BrokerError(400, "the method or a header has a forbidden character")
    methods = method_readings(request)
    if methods & {b"TRACE", b"TRACK"}:
        raise BrokerError(405, "TRACE and TRACK are refused, because they echo credentials")
    if b"CONNECT" in methods:
        raise BrokerError(405, "CONNECT is refused: connect directly, without proxy settings")
    hosts = values(request.headers, b"host")
    if len(hosts) != 1:
        raise BrokerError(400, "the request needs exactly one Host header")
    headers = [(b"Host", _authority(hosts[0], origin))]
    headers += without(end_to_end(request.headers), (b"host", b"expect"))
    if b"trailers" in tokens(request.headers, b"te"):
        headers.append((b"TE", b"trailers"))  # gRPC servers insist on it.
    return replace(request, target=_origin_form(request, origin), headers=headers)


def _origin_form(request: Request, origin: Origin) -> bytes:
    target = request.target
    if not _TARGET.fullmatch(target):
        raise BrokerError(400, "the request target has a forbidden character")
    if target.startswith(b"/") or (target == b"*" and request.method == b"OPTIONS"):
        return target
    absolute = _ABSOLUTE.fullmatch(target)
    if not absolute or absolute[1].lower() != origin.scheme:
        raise BrokerError(400, "the request target must be a path")
    _authority(absolute[2], origin)
    return b"/" + absolute[3].removeprefix(b"/")


def _authority(claimed: bytes, origin: Origin) -> bytes:
    """Check that a claimed host is `origin`, and normalise it so that no server misroutes it."""
    host = (f"[{origin.host}]" if ":" in origin.host else origin.host).encode()
    parts = _HOST_AND_PORT.fullmatch(claimed.lower())
    if not parts or parts[1] != host or int(parts[2] or origin.port) != origin.port:
        raise BrokerError(421, f"this connection is for {origin}, but the request names another")
    return b"%b:%d" % (host, origin.port) if parts[2] else host
