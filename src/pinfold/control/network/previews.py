"""A preview is an address at which one of a sandbox's exposed ports is served.

Each is derived from the home's key and the sandbox's id, so it is unguessable, and the same in
every session and after every restart.
"""

import base64
import contextlib
import hmac
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pinfold.control.vault import Vault
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import Sandbox
from pinfold.model.tokens import Caller
from pinfold.model.units import now_ms

MAX_PREVIEWS = 4096
"""The most previews on the whole server, since without a domain each is a listening socket."""
_LABEL_CHARACTERS = 26


@dataclass(frozen=True, slots=True)
class Preview:
    """A preview is one exposed port, with the subdomain and loopback address that lead to it."""

    sandbox_id: str
    port: int
    subdomain: str
    loopback_address: str


class Previews:
    """Knows every exposed port, and issues the tokens that open private previews."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._by_sandbox: dict[str, list[Preview]] = {}
        self.by_subdomain: dict[str, Preview] = {}
        self._reserved = 0
        self._watchers: list[Callable[[], None]] = []

    @contextlib.contextmanager
    def watched(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Call `on_change` within each change, so that a URL works once a caller has it."""
        self._watchers.append(on_change)
        try:
            yield
        finally:
            self._watchers.remove(on_change)

    def of(self, sandbox_id: str) -> list[Preview]:
        return self._by_sandbox.get(sandbox_id, [])

    @contextlib.contextmanager
    def exposing(self, sandbox_id: str, ports: tuple[int, ...]) -> Iterator[None]:
        """Reserve room for a sandbox's ports, and expose them if the block succeeds."""
        more = max(0, len(ports) - len(self.of(sandbox_id)))
        if more and len(self.by_subdomain) + self._reserved + more > MAX_PREVIEWS:
            raise InvalidRequestError(
                f"ports: the server has {MAX_PREVIEWS:,} exposed already. Delete some sandboxes."
            )
        self._reserved += more
        try:
            yield
        finally:
            self._reserved -= more
        self.expose(sandbox_id, ports)

    def expose(self, sandbox_id: str, ports: tuple[int, ...]) -> None:
        """Expose exactly these ports of a sandbox from now on."""
        if tuple(each.port for each in self.of(sandbox_id)) == ports:
            return
        for preview in self._by_sandbox.pop(sandbox_id, ()):
            del self.by_subdomain[preview.subdomain]
        if ports:
            self._by_sandbox[sandbox_id] = [self._derive(sandbox_id, port) for port in ports]
            self.by_subdomain |= {each.subdomain: each for each in self.of(sandbox_id)}
        for on_change in self._watchers:
            on_change()

    def issue_token(self, sandbox: Sandbox, maker: Caller, lifetime_ms: int) -> tuple[str, int]:
        """Return a token for a sandbox's previews, and its expiry. It ends with `maker`'s token."""
        expires = min(now_ms() + lifetime_ms, maker.expires_at)
        return self._token(sandbox.id, expires, maker.token_id or ""), expires

    def admits(self, sandbox: Sandbox, token: str, is_revoked: Callable[[str], bool]) -> bool:
        expires, _, rest = token.partition(".")
        maker_id = rest.partition("-")[0]
        if not (token.isascii() and expires.isdigit() and len(expires) < 20):
            return False
        genuine = hmac.compare_digest(token, self._token(sandbox.id, int(expires), maker_id))
        return genuine and now_ms() < int(expires) and not is_revoked(maker_id)

    def _token(self, sandbox_id: str, expires: int, maker_id: str) -> str:
        proof = self._vault.derive("preview token", sandbox_id, expires, maker_id)
        return f"{expires}.{maker_id}-{proof.hex()}"

    def _derive(self, sandbox_id: str, port: int) -> Preview:
        raw = self._vault.derive("preview", sandbox_id, port)
        label = base64.b32encode(raw).decode().lower()[:_LABEL_CHARACTERS]
        # It stays clear of 127.0.x.x, where the machine's own services are, and of .0 and .255.
        address = ".".join(["127", *(str(1 + byte % 254) for byte in raw[-3:])])
        return Preview(sandbox_id, port, label, address)
