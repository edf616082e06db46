"""The server is the one place that refreshes a subscription login, since a token works only once.

The gateway gets only the access token. It asks for a new one when a request finds it past half of
its life, or the provider refuses it. So an unused login costs nothing, and one in use outlasts a
server that is down for a while.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from pinfold.control.concurrency import Background, KeyedLocks
from pinfold.control.network import token_endpoint
from pinfold.control.network.subscription_store import Subscription, SubscriptionStore, key_of
from pinfold.control.network.token_endpoint import LoginEndedError, RefreshError
from pinfold.host.network import AccessToken, Network
from pinfold.model.egress.policy import Domain, Match, Matcher, Policy, Rule
from pinfold.model.egress.subscriptions import ISSUER_AT, ISSUERS, Login, log_in_again
from pinfold.model.errors import InvalidRequestError, NotFoundError, UnavailableError
from pinfold.model.units import MINUTE_MS, SECOND_MS, now_ms

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_PER_PROJECT = 1000
_HTTPS = 443
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = SECOND_MS, 5 * MINUTE_MS
_BETWEEN_REFUSALS_MS = 5 * MINUTE_MS
"""How often a refusal may cause a refresh, since a sandbox may be able to provoke one."""
_NEVER = 2**53


@dataclasses.dataclass
class _Attempts:
    """Paces the refreshes of one subscription."""

    problem: str = ""
    pause_ms: int = 0
    retry_at: int = 0
    next_refusal_at: int = 0
    is_refused: bool = False


class Subscriptions:
    """Keeps the projects' subscriptions, refreshes them, and gives the gateway their tokens."""

    def __init__(self, store: SubscriptionStore, network: Network, extra_ca_pem: str) -> None:
        self._store = store
        self._network = network
        self._extra_ca_pem = extra_ca_pem
        self._all = store.load()
        self._attempts: dict[str, _Attempts] = {}
        self._unsaved: set[str] = set()
        self._locks = KeyedLocks()
        self._work = Background()
        network.listen_for_tokens(self._on_token_wanted)

    def list(self, project: str) -> list[Subscription]:
        return [each for _, each in sorted(self._all.items()) if each.project == project]

    def get(self, project: str, name: str) -> Subscription:
        if found := self._all.get(key_of(project, name)):
            return found
        raise NotFoundError(f"There is no subscription {name}. {log_in_again(name)}")

    async def save(self, project: str, name: str, login: Login) -> Subscription:
        """Store a new login. Sandboxes that name the subscription use it from their next call."""
        return await self._to_the_end(self._save(project, name, login))

    async def delete(self, project: str, name: str) -> Subscription:
        return await self._to_the_end(self._delete(project, name))

    def brokered(self, project: str, policy: Policy) -> Policy:
        """Narrow each rule for a subscription to its agent's calls, and hand over its token."""

        def narrowed(domain: Domain, rule: Rule) -> list[Rule]:
            if not rule.subscription:
                return [rule]
            issuer, key = ISSUER_AT[domain.pattern], key_of(project, rule.subscription)
            self._publish(key)
            calls = {"POST": issuer.post_paths, "GET": issuer.get_paths}
            matches = (Match(Matcher("regex", f"^(?:{calls[m]})$"), (m,)) for m in calls)
            return [Rule(match, {}, tls_port=_HTTPS, subscription=key) for match in matches]

        domains = (
            Domain(each.pattern, tuple(new for rule in each.rules for new in narrowed(each, rule)))
            for each in policy.domains
        )
        return dataclasses.replace(policy, domains=tuple(domains))

    async def write_unsaved(self) -> None:
        """Store the refreshed tokens that the disk did not take at the time."""
        for key in [*self._unsaved]:
            await self._to_the_end(self._write_again(key))

    async def close(self) -> None:
        """Wait for the refreshes under way, whose answers are the only copies of their logins."""
        self._network.listen_for_tokens(lambda key, refused: None)
        await self._work.wait()
        with contextlib.suppress(OSError):
            await self.write_unsaved()

    async def _to_the_end(self, change: Coroutine[Any, Any, T]) -> T:
        """Finish a change even if its caller is cancelled, or disk and memory could differ."""
        task = asyncio.create_task(change)
        self._work.start(asyncio.wait([task]))
        return await asyncio.shield(task)

    async def _save(self, project: str, name: str, login: Login) -> Subscription:
        key = key_of(project, name)
        async with self._locks.hold(key), self._locks.hold("count", project):
            if key not in self._all and len(self.list(project)) >= MAX_PER_PROJECT:
                raise InvalidRequestError(
                    f"A project has at most {MAX_PER_PROJECT:,} subscriptions. Delete one."
                )
            subscription = Subscription(project, name, login, self._next_issue(key))
            await self._store.write(subscription)
            self._all[key] = subscription
            self._forget_attempts(key)
            return subscription

    async def _delete(self, project: str, name: str) -> Subscription:
        async with self._locks.hold(key := key_of(project, name)):
            subscription = self.get(project, name)
            await self._store.remove(key)
            del self._all[key]
            self._forget_attempts(key)
            return subscription

    def _forget_attempts(self, key: str) -> None:
        self._attempts.pop(key, None)
        self._unsaved.discard(key)
        self._publish(key)

    async def _write_again(self, key: str) -> None:
        async with self._locks.hold(key):
            if key in self._unsaved:
                await self._store.write(self._all[key])
                self._unsaved.remove(key)

    def _on_token_wanted(self, key: str, refused: int | None) -> None:
        self._work.start(self._answer(key, refused))

    async def _answer(self, key: str, refused: int | None) -> None:
        try:
            async with self._locks.hold(key):
                if (found := self._all.get(key)) and not found.has_ended:
                    attempts = self._attempts.setdefault(key, _Attempts())
                    if refused == found.issued_at and now_ms() >= attempts.next_refusal_at:
                        attempts.next_refusal_at = now_ms() + _BETWEEN_REFUSALS_MS
                        attempts.is_refused = True
                    if now_ms() >= _renewal_time(found, attempts):
                        await self._refresh(found, attempts)
        finally:
            self._publish(key, is_answer=True)

    async def _refresh(self, old: Subscription, attempts: _Attempts) -> None:
        key, host = old.key, ISSUERS[old.login.provider].token_host
        try:
            connection = await self._network.dial(host, _HTTPS)
            login = await asyncio.to_thread(
                token_endpoint.refresh, old.login, connection, self._extra_ca_pem
            )
            new = dataclasses.replace(old, login=login, issued_at=self._next_issue(key))
        except LoginEndedError:
            log.warning("%s has ended the login of the subscription %s", host, key)
            new = dataclasses.replace(old, has_ended=True)
        except (RefreshError, UnavailableError) as error:
            cause = str(error).removesuffix(".")
            log.warning("the subscription %s was not renewed at %s: %s", key, host, cause)
            attempts.problem = f"The login could not be renewed at {host}: {cause}."
            attempts.pause_ms = min(2 * attempts.pause_ms or _FIRST_PAUSE_MS, _LONGEST_PAUSE_MS)
            attempts.retry_at = now_ms() + attempts.pause_ms
            return
        self._all[key] = new
        self._attempts[key] = _Attempts(next_refusal_at=attempts.next_refusal_at)
        self._unsaved.add(key)
        with contextlib.suppress(OSError):  # `write_unsaved` tries again, and reports the error.
            await self._store.write(new)
            self._unsaved.remove(key)

    def _next_issue(self, key: str) -> int:
        return max(now_ms(), self._all[key].issued_at + 1 if key in self._all else 0)

    def _publish(self, key: str, *, is_answer: bool = False) -> None:
        self._network.give_token(self._access_token(key), is_answer=is_answer)

    def _access_token(self, key: str) -> AccessToken:
        advice = log_in_again(key.rpartition("/")[2])
        if (found := self._all.get(key)) is None:
            return AccessToken(key, problem=f"The server has no login. {advice}", has_ended=True)
        login, attempts = found.login, self._attempts.get(key, _Attempts())
        ended = f"The login has expired or was revoked. {advice}"
        workspace = login.account.get("chatgpt_account_id")
        return AccessToken(
            key,
            host=ISSUERS[login.provider].host,
            secret=login.access_token,
            headers={"ChatGPT-Account-ID": workspace} if isinstance(workspace, str) else {},
            issued_at=found.issued_at,
            renew_at=_NEVER if found.has_ended else _renewal_time(found, attempts),
            expires_at=login.expires_at,
            problem=ended if found.has_ended else attempts.problem,
            has_ended=found.has_ended,
        )


def _renewal_time(subscription: Subscription, attempts: _Attempts) -> int:
    expires_at = subscription.login.expires_at
    half_life = min((subscription.issued_at + expires_at) // 2, expires_at)
    return max(0 if attempts.is_refused else half_life, attempts.retry_at)
