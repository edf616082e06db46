"""Starts a command, either detached or tied to a block of the caller's code."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from pinfold.model.errors import InvalidRequestError, PinfoldError, SandboxPausedError
from pinfold.model.protocol.frames import CONTENT_TYPE
from pinfold.sdk.commands.command import SIGKILL, AsyncCommand, AsyncOutput, new_reader_name
from pinfold.sdk.commands.streams import FrameReader
from pinfold.sdk.content import Content
from pinfold.sdk.session import SESSION, SandboxLink
from pinfold.sdk.transport.api import Call, connection_lost, error_from_record
from pinfold.sdk.transport.backends.contract import TransportError
from pinfold.sdk.values import Duration, Json, StrPath, milliseconds, present, remote_path

_DEFAULT_TERMINAL = (80, 24)


def command_body(
    argv: Sequence[str],
    *,
    shell: bool = False,
    env: Mapping[str, str] | None,
    cwd: StrPath | None,
    sudo: bool,
    timeout: Duration | None,
    pty: bool | tuple[int, int] = False,
) -> Json:
    """Return the wire form of a command and of the options that every way to start one has."""
    if shell != isinstance(argv, str):
        raise TypeError(
            'Pass a list of arguments, as in ["ls", "-l"], or one string with shell=True.'
        )
    words = ["sh", "-c", argv] if isinstance(argv, str) else list(map(remote_path, argv))
    if not words:
        raise InvalidRequestError("The command is empty.")
    terminal = _DEFAULT_TERMINAL if pty is True else pty
    return present(
        command=words[0],
        args=words[1:],
        env=None if env is None else dict(env),
        cwd=None if cwd is None else remote_path(cwd),
        sudo=sudo,
        timeout=milliseconds(timeout, "timeout"),
        pty={"cols": terminal[0], "rows": terminal[1]} if terminal else None,
    )


async def detach(
    link: SandboxLink, body: Json, *, open_stdin: bool, key: str | None
) -> AsyncCommand:
    """Start a command that goes on without this process. `key` is its idempotency key."""
    body = present(
        **body, attachStdin=open_stdin, user=link.user, idempotencyKey=key, pinfoldKeepAlive=True
    )
    call = Call("POST", f"{SESSION}/cmd", body=body, idempotent=key is not None)
    return AsyncCommand(link.api, (await link.json(call))["command"])


@asynccontextmanager
async def attach(
    link: SandboxLink, body: Json, stdin: Content | None
) -> AsyncIterator[AsyncOutput]:
    """Start a command and feed it `stdin` in the background. Leaving the block kills it."""
    output = await _start_streaming(link, {**body, "attachStdin": stdin is not None})
    stdin_failure: Exception | None = None

    async def feed(source: Content) -> None:
        nonlocal stdin_failure
        writer = output.command._stdin()
        try:
            await writer.write(source)
            await writer.close()
        except Exception as error:
            if not writer.pipe_closed:
                # Closing stdin instead would make truncated input look complete.
                stdin_failure = error
                await _kill_if_running(output.command)

    async def kill_unless_paused(kind: object, error: BaseException | None, trace: object) -> None:
        if not isinstance(error, SandboxPausedError):  # Killing it would resume the sandbox.
            await _kill_if_running(output.command)

    async with AsyncExitStack() as stack:
        stack.push_async_exit(kill_unless_paused)
        await stack.enter_async_context(output)
        if stdin is not None:
            await stack.enter_async_context(link.api.backend.in_background(lambda: feed(stdin)))
        try:
            yield output
        except Exception:
            if stdin_failure is None:
                raise
    if stdin_failure is not None:
        raise stdin_failure


async def _start_streaming(link: SandboxLink, body: Json) -> AsyncOutput:
    name = new_reader_name()
    body = present(
        **body, wait=True, logs=True, user=link.user, pinfoldReader=name, pinfoldKeepAlive=True
    )
    call = Call("POST", f"{SESSION}/cmd", body=body, accept=CONTENT_TYPE, timeout=None)
    frames = FrameReader(await link.resuming(link.api.open, call))
    try:
        _, _, payload = await frames.next()
        if "error" in (record := json.loads(payload)):
            raise error_from_record(record["error"])
    except BaseException as error:
        await frames.close()
        if isinstance(error, TransportError):
            raise connection_lost(error) from error
        raise
    return AsyncOutput(
        AsyncCommand(link.api, record["command"]), follow=True, started=(name, frames)
    )


async def _kill_if_running(command: AsyncCommand) -> None:
    if command.info.exit_code is None:
        with command._api.backend.shielded(), suppress(PinfoldError):
            # The command may have exited unnoticed, and then its daemons must not be killed.
            if (await command.refresh()).exit_code is None:
                await command.kill(SIGKILL, scope="all")
