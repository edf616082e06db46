"""Terminals in a sandbox."""

from collections.abc import AsyncGenerator, Mapping, Sequence

from pinfold.model.errors import NotFoundError
from pinfold.sdk.commands.launch import command_body
from pinfold.sdk.session import SESSION_EXTRAS, SandboxLink
from pinfold.sdk.terminals.terminal import AsyncTerminal as AsyncTerminal
from pinfold.sdk.terminals.terminal import Terminal as Terminal
from pinfold.sdk.terminals.terminal import checked_size
from pinfold.sdk.transport.api import Call
from pinfold.sdk.transport.facade import Facade, iterated_as, method, waited_as
from pinfold.sdk.values import Duration, StrPath, milliseconds, present, segment

_TERMINALS = f"{SESSION_EXTRAS}/terminals"


class AsyncTerminals:
    def __init__(self, link: SandboxLink) -> None:
        self._link = link

    async def start(
        self,
        argv: Sequence[str] | None = None,
        *,
        shell: bool = False,
        name: str | None = None,
        size: tuple[int, int] = (80, 24),
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        keep_alive: Duration | None = None,
    ) -> AsyncTerminal:
        """Start a program, or else the user's login shell, in a terminal of `(cols, rows)`.

        If the user has a running terminal of that `name`, this raises `ConflictError`. With
        `keep_alive`, the session lasts until the terminal has gone that long with no output and no
        client.
        """
        cols, rows = checked_size(*size)
        program = ["sh"] if argv is None else argv
        body = {
            **command_body(
                program, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=False
            ),
            **present(name=name, cols=cols, rows=rows, user=self._link.user),
            **present(keepAlive=milliseconds(keep_alive, "keep_alive")),
        }
        if argv is None:
            del body["command"]
        answer = await self._link.json(Call("POST", _TERMINALS, body=body))
        return AsyncTerminal(self._link.api, answer["terminal"], is_new=True)

    async def list(self) -> AsyncGenerator[AsyncTerminal, None]:
        """Those that are running, newest first. This resumes nothing."""
        await self._link.refresh()
        answer = await self._link.api.json(self._link.in_session(Call("GET", _TERMINALS)))
        for raw in answer["terminals"]:
            if self._link.user in (None, raw["command"].get("user")):
                yield AsyncTerminal(self._link.api, raw)

    async def get(self, name_or_id: str) -> AsyncTerminal:
        """A running terminal of this user by its name, or any of the latest session by its id."""
        # Names are each user's own, so that none can pass a terminal off as another's.
        named = [each async for each in self.list() if each.info.name == name_or_id]
        if mine := [each for each in named if each.info.raw["own"] or self._link.user]:
            return mine[0]
        try:
            call = self._link.in_session(Call("GET", f"{_TERMINALS}/{segment(name_or_id)}"))
            return AsyncTerminal(self._link.api, (await self._link.api.json(call))["terminal"])
        except NotFoundError:
            raise NotFoundError(
                f"Sandbox {self._link.name} has no terminal {name_or_id!r}."
            ) from None


class Terminals(Facade[AsyncTerminals]):
    start = method(waited_as(Terminal, AsyncTerminals.start))
    list = method(iterated_as(Terminal, AsyncTerminals.list))
    get = method(waited_as(Terminal, AsyncTerminals.get))
