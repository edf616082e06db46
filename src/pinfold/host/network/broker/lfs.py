"""This module keeps the tokens that a forge issues for Git LFS out of the sandbox.

A batch reply lists transfers, each with a URL and often a new `Authorization`, which on GitLab
also pushes to the repository. The sandbox gets a ticket in its place: the token and its one use,
encrypted. The broker redeems the ticket on the way out.
"""

import base64
import contextlib
import hashlib
import json
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from cryptography.fernet import Fernet, InvalidToken

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import (
    BrokerError,
    FixedBody,
    Handler,
    Origin,
    Request,
    Response,
    values,
    without,
)
from pinfold.host.network.broker.responses import decoded
from pinfold.host.network.broker.rules import PATH_OVERRIDES, method_readings
from pinfold.host.network.broker.wire import TimeSlice
from pinfold.host.network.buffers import ConnectionAccount
from pinfold.model.egress.policy import Rule

_SCHEME = b"Pinfold-Ticket "
_MEDIA_TYPE = b"application/vnd.git-lfs+json"
# HEAD and PATCH are for resumable uploads.
_METHODS = {"download": {b"GET"}, "upload": {b"PUT", b"HEAD", b"PATCH"}, "verify": {b"POST"}}
_URL, _VALUE = re.compile(r"https?://[!-~]+"), re.compile(r"[ -~]+")
_SIGNATURE = "AWS4-HMAC-SHA256 "
"""This starts a signature of one request to S3, which opens no more than a ticket would."""


@dataclass(frozen=True, slots=True, repr=False)
class Transfer:
    """A transfer is one action of a batch reply, with the token that the forge issued for it."""

    action: str
    url: str
    authorization: str

    @property
    def origin(self) -> Origin:
        url = urlsplit(self.url)
        tls = url.scheme == "https"
        return Origin(url.hostname or "", url.port or (443 if tls else 80), tls)

    @property
    def target(self) -> str:
        return urlsplit(self.url)._replace(scheme="", netloc="", fragment="").geturl() or "/"

    def aim(self, request: Request) -> Request:
        """Return the request with the transfer's own URL, whichever the client asked for."""
        if not method_readings(request) <= _METHODS.get(self.action, set()):
            raise BrokerError(403, "the Git LFS ticket is for another method")
        host = urlsplit(self.url).netloc.rpartition("@")[2]
        kept = without(request.headers, PATH_OVERRIDES | {b"host", b"authorization"})
        headers = [(b"Host", host.encode()), *kept]
        return replace(request, target=self.target.encode(), headers=headers)


class Tickets:
    """Issues and redeems the tickets of one sandbox for one origin.

    Nothing is stored, so they outlast the gateway. They end with the secrets that earned them.
    """

    def __init__(
        self, key: str, origin: Origin, rules: Sequence[Rule], account: ConnectionAccount
    ) -> None:
        self._key = key
        self._origin = origin
        self._rules = rules
        self._account = account

    @cached_property
    def _cipher(self) -> Fernet:
        inputs = self._key, self._origin, [rule.headers for rule in self._rules]
        return Fernet(base64.urlsafe_b64encode(hashlib.sha256(repr(inputs).encode()).digest()))

    def redeem(self, request: Request) -> Transfer | None:
        """Return the transfer that a request has a ticket for, if it has a ticket."""
        given = b"".join(values(request.headers, b"authorization"))
        # Without rules there is no key, so anyone could make a ticket.
        if not (self._rules and given.startswith(_SCHEME)):
            return None
        try:
            return Transfer(*json.loads(self._cipher.decrypt(given.removeprefix(_SCHEME))))
        except InvalidToken:
            raise BrokerError(403, "the Git LFS ticket is not valid here: try again") from None

    @contextlib.asynccontextmanager
    async def issuing(self, send: Handler, request: Request) -> AsyncIterator[Response]:
        """Send a request and, if the answer is a batch reply, put tickets in it."""
        async with send(request) as response:
            if not _is_batch_reply(request, response):
                yield response
                return
            with contextlib.ExitStack() as charges:
                response = decoded(response)
                body = await self._with_tickets(await self._read(response, charges))
                charges.enter_context(self._account.charged(len(body)))
                headers = without(response.headers, (b"content-length",))
                headers.append((b"Content-Length", b"%d" % len(body)))
                yield replace(response, headers=headers, body=FixedBody(body))

    async def _read(self, response: Response, charges: contextlib.ExitStack) -> bytes:
        whole = bytearray()
        while response.body and (piece := await response.body.read()):
            charges.enter_context(self._account.charged(len(piece)))
            whole += piece
            if len(whole) > limits.LFS_REPLY_SIZE:
                raise BrokerError(502, "the Git LFS reply is too large: lower git's batch size")
        return bytes(whole)

    async def _with_tickets(self, body: bytes) -> bytes:
        time_slice = TimeSlice(self._account.client.busy_connections)
        try:
            reply = json.loads(body or b"{}")
            for name, action in _actions(reply):
                self._replace_token(name, action)
                await time_slice.yield_if_spent()
            return json.dumps(reply).encode()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise BrokerError(502, "the Git LFS reply cannot be checked for tokens") from None

    def _replace_token(self, name: str, action: dict[str, Any]) -> None:
        for header, value in (action.get("header") or {}).items():
            if header.lower() != "authorization" or not value or value.startswith(_SIGNATURE):
                continue
            transfer = Transfer(name, action["href"], value)
            if not (_URL.fullmatch(transfer.url) and _VALUE.fullmatch(value)):
                raise ValueError
            ticket = self._cipher.encrypt(json.dumps(astuple(transfer)).encode())
            action["header"][header] = (_SCHEME + ticket).decode()
            if transfer.origin != self._origin:
                # The broker sees only this origin's requests, and passes this one on.
                action["href"] = f"https://{self._origin}{transfer.target}"


def _is_batch_reply(request: Request, response: Response) -> bool:
    """Go by the type as well as the path, since a server may take other spellings of that."""
    path = unquote_to_bytes(request.target.partition(b"?")[0]).lower()
    kind = b"".join(values(response.headers, b"content-type")).lower()
    is_lfs = kind.startswith(_MEDIA_TYPE) or b"/lfs/objects/batch" in path
    return is_lfs and response.status < 300 and response.body is not None


def _actions(reply: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield every action. Older servers answer with a lone object, or with `_links` as well."""
    for each in (reply, *(reply.get("objects") or ())):
        for key in ("actions", "_links"):
            yield from (item for item in (each.get(key) or {}).items() if item[1])
