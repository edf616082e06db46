"""Runs code in a sandbox's Jupyter kernels, and manages them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, final

from pinfold.model.errors import ExecutableNotFoundError
from pinfold.model.interpreter import calls
from pinfold.model.interpreter.calls import KernelCall, Limits
from pinfold.model.interpreter.records import Execution, KernelError, KernelInfo, StateLoss
from pinfold.model.interpreter.replies import Reply
from pinfold.model.units import MIB
from pinfold.sdk.commands.launch import attach, command_body
from pinfold.sdk.session import SandboxLink, SandboxPart
from pinfold.sdk.transport.facade import Facade, method, waited
from pinfold.sdk.values import Duration, StrPath, remote_path, seconds

Callbacks = Mapping[str, Callable[[Any], object] | None]

_LIMITS = Limits(head=8_000_000, tail=1_000_000, results=1000, result_bytes=32 * MIB)
_REPLACED = StateLoss(
    code="restarted", message="The kernel is not the one that ran this handle's last code."
)


@final
class AsyncKernels(SandboxPart):
    """Manages the kernels of `run_code`. Each user has its own, and each name is one of them."""

    def __init__(self, link: SandboxLink, last_used: dict[str, str]) -> None:
        super().__init__(link)
        self._last_used = last_used
        """The id that each name's kernel last had. A kernel tells only one caller of a loss."""

    async def restart(
        self, name: str = "default", *, python: StrPath | None = None, cwd: StrPath | None = None
    ) -> KernelInfo:
        """Start a new kernel, in place of any that has the name. If that fails, the old one stays.

        `python` and `cwd` hold for the name until you change them or `stop` it. By default they are
        the venv in the directory or else `python3`, and the sandbox's working directory.
        """
        python, cwd = (None if each is None else remote_path(each) for each in (python, cwd))
        reply = await self._send(calls.start(name, restart=True, python=python, cwd=cwd), Reply())
        self._last_used.pop(name, None)
        if not reply.kernels:
            raise KernelError("The kernel ended as soon as it had started. Try again.")
        return reply.kernels[0]

    async def interrupt(self, name: str = "default") -> None:
        """Raise `KeyboardInterrupt` in the code that is running, if any, and wait for its end."""
        await self._send(calls.control("interrupt", name), Reply())

    async def stop(self, name: str = "default") -> None:
        """End a kernel, if it runs, which frees its memory."""
        await self._send(calls.control("stop", name), Reply())
        self._last_used.pop(name, None)

    async def list(self) -> list[KernelInfo]:
        """List the running kernels, by name."""
        return (await self._send(calls.control("list"), Reply())).kernels

    async def _run(
        self,
        name: str,
        code: str,
        env: Mapping[str, str],
        timeout: Duration | None,
        callbacks: Callbacks,
    ) -> Execution:
        limit = None if timeout is None else seconds(timeout, "timeout")
        call, expected = calls.run(name, code, env, limit, _LIMITS), self._last_used.get(name)
        reply = await self._send(call, Reply(_LIMITS), callbacks)
        if reply.is_absent:
            await self._send(calls.start(name), Reply())
            reply = await self._send(call, Reply(_LIMITS), callbacks)
        execution = reply.execution()
        if expected and expected != reply.kernel_id and not execution.state_lost:
            execution = replace(execution, state_lost=_REPLACED)
        if execution.state_lost and execution.status not in ("ok", "error"):
            self._last_used.pop(name, None)
        else:
            self._last_used[name] = reply.kernel_id or ""
        return execution

    async def _send(
        self, call: KernelCall, reply: Reply, callbacks: Callbacks | None = None
    ) -> Reply:
        body = command_body(call.argv, env=call.env, cwd=None, sudo=False, timeout=call.timeout)
        has_started = False
        try:
            async with attach(self._link, body, None) as output:
                has_started = True
                async for chunk in output:
                    if chunk.stream == "stderr":
                        reply.complain(chunk.data)
                        continue
                    for kind, value in reply.feed(chunk.data):
                        callback = (callbacks or {}).get(kind)
                        if callback and inspect.isawaitable(outcome := callback(value)):
                            await outcome
        except ExecutableNotFoundError:
            if has_started:  # It came from a callback.
                raise
            raise calls.no_python() from None
        reply.require_whole()
        return reply


@final
class Kernels(Facade[AsyncKernels]):
    """Manages the kernels of `run_code`. Each user has its own, and each name is one of them."""

    restart = method(waited(AsyncKernels.restart))
    interrupt = method(waited(AsyncKernels.interrupt))
    stop = method(waited(AsyncKernels.stop))
    list = method(waited(AsyncKernels.list))
