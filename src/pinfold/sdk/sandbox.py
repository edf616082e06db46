"""Sandboxes. `sync_sandbox` has the blocking face of this class."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Self, final

from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.sdk.api import Api, Call
from pinfold.sdk.client import Client
from pinfold.sdk.commands import (
    DEFAULT_MAX_OUTPUT,
    AsyncCommand,
    AsyncOutput,
    collect,
)
from pinfold.sdk.files import AsyncFiles
from pinfold.sdk.launch import attach, command_body, detach
from pinfold.sdk.link import SANDBOXES, SESSION, SandboxLink, sandbox_path
from pinfold.sdk.records import SandboxInfo, SessionInfo, session_info
from pinfold.sdk.results import Result
from pinfold.sdk.settings import settings_body
from pinfold.sdk.sources import Source
from pinfold.sdk.values import (
    Duration,
    Json,
    Size,
    StrPath,
    milliseconds,
    present,
    segment,
    size_in_bytes,
)


@final
class AsyncSandbox:
    """A named Linux computer. A call that needs it running resumes it if it has stopped.

    Leaving the `async with` block of a sandbox from `create` deletes it. One that was found by
    name, `get_or_create` included, is never deleted for you.
    """

    def __init__(self, link: SandboxLink, *, created: bool = False, owned: bool = False) -> None:
        self._link = link
        self._created = created
        self._owned = owned

    @staticmethod
    async def create(
        name: str | None = None,
        *,
        image: str | None = None,
        runtime: str | None = None,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        persistent: bool | None = None,
        client: Client | None = None,
    ) -> "AsyncSandbox":
        """Create a sandbox and boot it. What is left out takes the server's default.

        It stops after `timeout`, even if this call was cancelled before it could return it.
        """
        settings = settings_body(
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            timeout=timeout,
            env=env,
            tags=tags,
            persistent=persistent,
        )
        body = present(name=name, image=image, runtime=runtime, **settings)
        api = Api.of(client)
        call = Call("POST", SANDBOXES if runtime else "/v3/sandboxes", body=body)
        link = SandboxLink(api, (await api.json(call))["sandbox"])
        return AsyncSandbox(link, created=True, owned=True)

    @staticmethod
    async def get(name: str, *, client: Client | None = None) -> "AsyncSandbox":
        """Find a sandbox, without resuming it."""
        api = Api.of(client)
        answer = await api.json(Call("GET", sandbox_path(name)))
        return AsyncSandbox(SandboxLink(api, answer["sandbox"]))

    @staticmethod
    async def get_or_create(
        name: str,
        *,
        image: str | None = None,
        runtime: str | None = None,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        persistent: bool | None = None,
        client: Client | None = None,
    ) -> "AsyncSandbox":
        """Find a sandbox as it is, or else create it with these options.

        Callers that race get the same sandbox, and `created` is true for just one of them.
        """
        patience = Api.of(client).patience()
        while True:
            try:
                return await AsyncSandbox.get(name, client=client)
            except NotFoundError:
                pass
            try:
                sandbox = await AsyncSandbox.create(
                    name,
                    image=image,
                    runtime=runtime,
                    vcpus=vcpus,
                    memory=memory,
                    processes=processes,
                    timeout=timeout,
                    env=env,
                    tags=tags,
                    persistent=persistent,
                    client=client,
                )
            except InvalidRequestError as error:
                if error.code != "name_taken":
                    raise
                await patience.wait_or_raise(error)
            else:
                return AsyncSandbox(sandbox._link, created=True)

    @staticmethod
    async def list(
        *,
        prefix: str | None = None,
        tags: Mapping[str, str] | None = None,
        client: Client | None = None,
    ) -> AsyncGenerator["AsyncSandbox", None]:
        """The sandboxes that have all of `tags`: newest first, or by name given a `prefix`."""
        api, wanted = Api.of(client), dict(tags or {}).items()
        # The server filters by one tag only.
        query = {"tags": next((f"{key}:{value}" for key, value in wanted), None)}
        if prefix:
            query |= {"namePrefix": prefix, "sortBy": "name", "sortOrder": "asc"}
        async for raw in api.pages(SANDBOXES, "sandboxes", query):
            if wanted <= raw.get("tags", {}).items():
                yield AsyncSandbox(SandboxLink(api, raw))

    @property
    def name(self) -> str:
        return self._link.info.name

    @property
    def info(self) -> SandboxInfo:
        """As of the last answer from the server."""
        return self._link.info

    @property
    def created(self) -> bool:
        """Whether the call that gave this handle also made the sandbox."""
        return self._created

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._link)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.name} {self.info.status}>"

    async def run(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        stdin: Source | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
        check: bool = False,
        max_output: Size = DEFAULT_MAX_OUTPUT,
    ) -> Result:
        """Run a command to its end, and return its exit code and output.

        `argv` is a list, or with `shell` a string for `sh -c`. `timeout` kills all that the command
        started, which gives 137. `pty` is true or `(cols, rows)`. With `check`, a failure raises
        `CommandFailedError`. The command is killed if this call is interrupted, or raises
        `OutputLimitError` because the two streams together passed `max_output`.
        """
        limit = size_in_bytes(max_output)
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        async with attach(self._link, body, stdin) as output:
            return await collect(output, check=check, limit=limit)

    def stream(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        stdin: Source | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> AbstractAsyncContextManager[AsyncOutput]:
        """Like `run`, as a context manager that gives output of any size as it comes.

        If the block ends before the command does, the command is killed.
        """
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        return attach(self._link, body, stdin)

    async def start(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        open_stdin: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> AsyncCommand:
        """Like `run`, but return at once. The command goes on whatever becomes of this process."""
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        return await detach(self._link, body, open_stdin=open_stdin)

    async def get_command(self, command_id: str, *, session_id: str | None = None) -> AsyncCommand:
        """Reattach to a command of the latest session, or of the one named."""
        path = f"{await self._session_path(session_id)}/cmd/{segment(command_id)}"
        answer = await self._link.api.json(Call("GET", path))
        return AsyncCommand(self._link.api, answer["command"])

    async def commands(
        self, *, session_id: str | None = None
    ) -> AsyncGenerator[AsyncCommand, None]:
        """The commands of the latest session, or of the one named, newest first."""
        path = f"{await self._session_path(session_id)}/cmd"
        async for raw in self._link.api.pages(path, "commands", {}):
            yield AsyncCommand(self._link.api, raw)

    async def sessions(self) -> AsyncGenerator[SessionInfo, None]:
        """Each boot of this sandbox, newest first."""
        path = f"{SANDBOXES}/sessions"
        async for raw in self._link.api.pages(path, "sessions", {"name": self.name}):
            yield session_info(raw)

    async def refresh(self) -> SandboxInfo:
        """Fetch `info` again."""
        await self._link.refresh()
        return self.info

    async def update(
        self,
        *,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        persistent: bool | None = None,
    ) -> SandboxInfo:
        """Replace the settings given. Resources, `timeout` and `env` wait for the next session."""
        body = settings_body(
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            timeout=timeout,
            env=env,
            tags=tags,
            persistent=persistent,
        )
        await self._change(Call("PATCH", self._link.path, body=body, idempotent=True))
        return self.info

    async def extend_timeout(self, duration: Duration) -> SessionInfo:
        """Let the running session last that much longer."""
        body = {"duration": milliseconds(duration, "duration")}
        answer = await self._link.json(Call("POST", f"{SESSION}/extend-timeout", body=body))
        self._link.learn_deadline(session := session_info(answer["session"]))
        return session

    async def stop(self) -> SessionInfo:
        """End the running session, if there is one, and every process in it."""
        path = f"{await self._session_path(None)}/stop"
        answer = await self._change(Call("POST", path, body={}, idempotent=True))
        return session_info(answer["session"])

    async def delete(self, *, missing_ok: bool = False) -> None:
        """Stop the sandbox and remove it."""
        try:
            await self._change(Call("DELETE", self._link.path, idempotent=missing_ok))
        except NotFoundError:
            if not missing_ok:
                raise
        self._owned = False  # The name may be someone else's by the end of the block.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._owned:
            return
        try:
            with self._link.api.backend.shielded():
                await self.delete(missing_ok=True)
        except PinfoldError as failure:
            if error is None:
                raise
            error.add_note(f"Sandbox {self.name} could not be deleted: {failure}")

    async def _change(self, call: Call) -> Json:
        self._link.learn(answer := await self._link.api.json(call))
        return answer

    async def _session_path(self, session_id: str | None) -> str:
        # Someone else may have resumed the sandbox since this handle last heard of it.
        return SESSION.format(session=segment(session_id or (await self._link.refresh()).id))
