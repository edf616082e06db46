"""Creates, verifies and revokes tokens. Except for OIDC, only a recorded token is valid.

Tokens are stored in the catalog and cached in memory, where each request looks them up.
"""

import asyncio
import contextlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

import sqlalchemy as sa

from pinfold.control.auth.logins import MAX_LOGINS, Codes, login_grant
from pinfold.control.auth.minting import Grant, digest_of, mint
from pinfold.control.auth.oidc import OidcVerifier
from pinfold.control.auth.revocation import TokenWatch
from pinfold.control.auth.tickets import Ticket, Tickets
from pinfold.control.catalog import Catalog, Tables
from pinfold.control.events import notices
from pinfold.control.events.feed import Events
from pinfold.host.images.store import ImageStore
from pinfold.model.errors import AuthenticationError, InvalidRequestError, NotFoundError
from pinfold.model.records import Page, PageRequest
from pinfold.model.tokens import Caller, SandboxRef, Token
from pinfold.model.units import now_ms

log = logging.getLogger(__name__)

MAX_PROJECT_TOKENS = 10_000
MAX_SANDBOX_TOKENS = 1000
"""The most tokens of one sandbox. They are counted separately, and use none of the project's."""
_REMEDY = "Get another from `pinfold token create`, or `pinfold setup` on the server's machine."


class Tokens:
    """Keeps every current token. Changes hold one lock, and requests read only memory."""

    def __init__(
        self, catalog: Catalog, events: Events, images: ImageStore, oidc: OidcVerifier
    ) -> None:
        self._catalog = catalog
        self._events = events
        self._images = images
        self._oidc = oidc
        self.tickets = Tickets()
        self.codes = Codes()
        self._watches: set[TokenWatch] = set()
        self._changing = asyncio.Lock()
        self._by_id: dict[str, Token] = {}
        self._by_digest: dict[str, Caller] = {}
        for token in self._catalog.read.tokens.all():
            self._remember(token)

    async def verify(self, text: str) -> Caller:
        caller = self._by_digest.get(digest_of(text)) or await self._oidc.verify(text)
        if caller is None:
            raise AuthenticationError(
                f"The token has expired, was revoked, or is not for this server. {_REMEDY}"
            )
        self.require_current(caller)
        return caller

    def require_current(self, caller: Caller) -> None:
        if now_ms() >= caller.expires_at:
            raise AuthenticationError(f"The token has expired. {_REMEDY}")
        if self.is_revoked(caller.token_id):
            raise AuthenticationError(f"The token was revoked. {_REMEDY}")

    def is_revoked(self, token_id: str | None) -> bool:
        """Say whether a token was revoked. An OIDC token has no id, and never is."""
        return bool(token_id) and token_id not in self._by_id

    @contextlib.contextmanager
    def watch(self, caller: Caller) -> Iterator[TokenWatch]:
        """Yield a watch that ends when the caller's token expires or is revoked."""
        self._watches.add(watch := TokenWatch(caller))
        if self.is_revoked(caller.token_id):  # It may have been revoked since verification.
            watch.end()
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    def verify_ticket(self, text: str) -> Ticket:
        if (ticket := self.tickets.find(text)) is None:
            raise AuthenticationError("token: is not a current ticket. Ask for another terminal.")
        self.require_current(ticket.caller)
        return ticket

    def verify_code(self, text: str) -> Caller:
        if (caller := self.codes.spend(text)) is None:
            raise AuthenticationError(
                "This sign-in link has expired, or was already used. `pinfold ui` makes another."
            )
        self.require_current(caller)
        return caller

    async def sign_in(self, maker: Caller) -> tuple[Token, str]:
        made = await self.create(maker, login_grant(maker))
        async with self._changing:
            logins = [
                each
                for each in self._by_id.values()
                if each.form == "login"
                # An OIDC subject may be in several projects, and each issuer has its own.
                and (each.project, each.created_by) == (maker.project, maker.subject)
            ]
            await self._remove(sorted(logins, key=lambda each: each.created_at)[:-MAX_LOGINS])
        return made

    async def sign_out(self, caller: Caller) -> None:
        if not caller.is_login:
            raise InvalidRequestError("This token is no login. `pinfold token revoke` ends it.")
        async with self._changing:
            await self._remove(filter(None, [self.record_of(caller)]))

    async def create(self, maker: Caller, grant: Grant) -> tuple[Token, str]:
        """Create a token. Return its record and its secret text, which is never available again."""
        async with self._changing:
            # The maker may have been revoked during the wait. Its new token would escape that.
            self.require_current(maker)
            token, text = mint(self.behind(maker), grant)
            if grant.sandbox and grant.user:
                self._require_ordinary(grant.sandbox, grant.user)
            self._require_room(token)
            await self._catalog.write(lambda tables: tables.tokens.insert(token))
            self._remember(token)
            self._events.publish(notices.of_token("token.created", token, "was created"))
        log.info("%s made the token %s in project %s", maker.subject, token.id, token.project)
        return token, text

    def record_of(self, caller: Caller) -> Token | None:
        return self._by_id.get(caller.token_id or "")

    def behind(self, caller: Caller) -> Caller:
        """Return the caller whose token made a login, or `caller` itself if it is not a login.

        A token created in the dashboard belongs to that parent, so that it outlives the login.
        """
        login = self.record_of(caller) if caller.is_login else None
        parent = login and self._by_id.get(login.parent_id or "")
        return parent.caller() if parent else caller

    def page(self, caller: Caller, page: PageRequest) -> Page[Token]:
        rows = self._catalog.read.tokens
        # The ids go as one value, since there may be more than a statement has parameters.
        ids = json.dumps([each.id for each in self._governed_by(caller)])
        governed = sa.select(sa.func.json_each(ids).table_valued("value").c.value)
        return rows.page(page, rows.c.id.in_(governed), rows.c.expires_at > now_ms())

    async def revoke(self, caller: Caller, token_id: str) -> list[Token]:
        """Revoke a token and its descendants, and return them all, with that token first."""
        async with self._changing:
            self.require_current(caller)
            found = [each for each in self._governed_by(caller) if each.id == token_id]
            if not found:
                raise NotFoundError("There is no token of that id. `pinfold token ls` lists them.")
            revoked = await self._remove(found)
        log.info("%s revoked %s", caller.subject, ", ".join(each.id for each in revoked))
        return revoked

    async def revoke_user(self, sandbox_id: str, user: str) -> None:
        """Revoke a removed user's tokens, or they would work for the next user of that name."""
        async with self._changing:
            await self._remove(t for t in self._of_sandbox(sandbox_id) if t.user == user)

    async def revoke_sandbox(self, sandbox_id: str) -> None:
        if self._of_sandbox(sandbox_id):
            async with self._changing:
                await self._remove(self._of_sandbox(sandbox_id))

    async def end_expired_requests(self) -> None:
        """End the requests whose tokens have expired while they ran."""
        now = now_ms()
        for watch in self._watches:
            if now >= watch.caller.expires_at:
                watch.end()

    async def prune(self) -> None:
        """Remove the tokens that have expired, or whose sandboxes are gone."""
        async with self._changing:
            now = now_ms()
            named = {token.sandbox_id for token in self._by_id.values()}
            gone = {key for key in named if key and not self._catalog.read.sandboxes.first(id=key)}
            await self._remove(
                token
                for token in self._by_id.values()
                if now >= token.expires_at or token.sandbox_id in gone
            )

    async def _remove(self, tokens: Iterable[Token]) -> list[Token]:
        doomed = self._with_descendants(tokens)

        def delete(tables: Tables) -> None:
            for token in doomed:
                tables.tokens.delete(id=token.id)

        if doomed:
            await self._catalog.write(delete)
        for token in doomed:
            del self._by_id[token.id], self._by_digest[token.digest]
            what = "expired" if now_ms() >= token.expires_at else "was revoked"
            self._events.publish(notices.of_token("token.revoked", token, what))
        for watch in self._watches:
            if self.is_revoked(watch.caller.token_id):
                watch.end()
        return doomed

    def _remember(self, token: Token) -> None:
        self._by_id[token.id] = token
        self._by_digest[token.digest] = token.caller()

    def _of_sandbox(self, sandbox_id: str) -> list[Token]:
        return [each for each in self._by_id.values() if each.sandbox_id == sandbox_id]

    def _governed_by(self, caller: Caller) -> list[Token]:
        """List the tokens that a caller may see and revoke."""
        if caller.operator:
            return [*self._by_id.values()]
        if caller.sandbox:
            return self._with_descendants(filter(None, [self.record_of(self.behind(caller))]))
        return [t for t in self._by_id.values() if t.project == caller.project and not t.operator]

    def _with_descendants(self, tokens: Iterable[Token]) -> list[Token]:
        children = defaultdict(list)
        for token in self._by_id.values():
            children[token.parent_id].append(token)
        family = [*tokens]
        for token in family:
            family += children.pop(token.id, ())
        return [*dict.fromkeys(family)]

    def _require_room(self, new: Token) -> None:
        scope, now = (new.project, new.sandbox_id), now_ms()
        limit = MAX_SANDBOX_TOKENS if new.sandbox_id else MAX_PROJECT_TOKENS
        peers = [t for t in self._by_id.values() if (t.project, t.sandbox_id) == scope]
        if sum(now < each.expires_at for each in peers) >= limit:
            owner = "sandbox" if new.sandbox_id else "project"
            raise InvalidRequestError(f"The {owner} has {limit:,} tokens. Revoke some.")

    def _require_ordinary(self, sandbox: SandboxRef, user: str) -> None:
        found = self._catalog.read.sandboxes.first(id=sandbox.id)
        image = found and self._images.get(found.image_digest)
        if user == "root" or (image and user == image.user.partition(":")[0]):
            raise InvalidRequestError(
                f"user: {user} administers the sandbox, so a token could not hold it back. "
                "Name another user, or none for a token of the whole sandbox."
            )
