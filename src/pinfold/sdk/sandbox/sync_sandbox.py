"""Defines `Sandbox`, the sync class that is derived from `AsyncSandbox`."""

from typing import TYPE_CHECKING, Final, Self, final

from pinfold.sdk.commands.command import Command, Output
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.options import SandboxInfo
from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.facade import (
    Facade,
    as_facade,
    entered,
    entered_as,
    iterated,
    iterated_as,
    method,
    mirrored,
    static,
    waited,
    waited_as,
)

if TYPE_CHECKING:  # These are slow to import, and most programs never ask for them.
    from pinfold.sdk.accounts.groups import Groups
    from pinfold.sdk.accounts.users import Users
    from pinfold.sdk.commands.services import Services
    from pinfold.sdk.files.operations import Files
    from pinfold.sdk.kernels import Kernels
    from pinfold.sdk.network.egress import Network
    from pinfold.sdk.terminals.terminal import Terminals


def _sandbox(inner: AsyncSandbox) -> "Sandbox":
    return Sandbox(inner)


def _snapshot_if_any(inner: AsyncSnapshot | None) -> Snapshot | None:
    return None if inner is None else Snapshot(inner)


@final
class Sandbox(Facade[AsyncSandbox]):
    """A sandbox is a named Linux computer. A call that needs it running resumes it if need be.

    Leaving the `with` block of a sandbox from `create` or `fork` deletes it. One that was found by
    name, `get_or_create` included, is never deleted for you.
    """

    create = static(waited_as(_sandbox, AsyncSandbox.create))
    get = static(waited_as(_sandbox, AsyncSandbox.get))
    get_or_create = static(waited_as(_sandbox, AsyncSandbox.get_or_create))
    list = static(iterated_as(_sandbox, AsyncSandbox.list))

    name: Final[str] = mirrored(AsyncSandbox.name)
    info: Final[SandboxInfo] = mirrored(AsyncSandbox.info)
    created: Final[bool] = mirrored(AsyncSandbox.created)

    @property
    def files(self) -> "Files":
        """Reads, writes and copies its files."""
        from pinfold.sdk.files.operations import Files

        return Files(self._inner.files)

    @property
    def network(self) -> "Network":
        """Changes its network policy, and reads its log of connections."""
        from pinfold.sdk.network.egress import Network

        return Network(self._inner.network)

    @property
    def terminals(self) -> "Terminals":
        """Starts and finds its terminals."""
        from pinfold.sdk.terminals.terminal import Terminals

        return Terminals(self._inner.terminals)

    @property
    def services(self) -> "Services":
        """Manages the commands that start with each of its sessions."""
        from pinfold.sdk.commands.services import Services

        return Services(self._inner.services)

    @property
    def kernels(self) -> "Kernels":
        """Restarts, interrupts and stops the kernels of `run_code`."""
        from pinfold.sdk.kernels import Kernels

        return Kernels(self._inner.kernels)

    @property
    def users(self) -> "Users":
        """Manages its Linux users."""
        from pinfold.sdk.accounts.users import Users

        return Users(self._inner.users)

    @property
    def groups(self) -> "Groups":
        """Manages the groups of its users."""
        from pinfold.sdk.accounts.groups import Groups

        return Groups(self._inner.groups)

    as_user = method(as_facade(_sandbox, AsyncSandbox.as_user))
    run = method(waited(AsyncSandbox.run))
    stream = method(entered_as(Output, AsyncSandbox.stream))
    start = method(waited_as(Command, AsyncSandbox.start))
    run_code = method(waited(AsyncSandbox.run_code))
    get_command = method(waited_as(Command, AsyncSandbox.get_command))
    commands = method(iterated_as(Command, AsyncSandbox.commands))
    sessions = method(iterated(AsyncSandbox.sessions))
    refresh = method(waited(AsyncSandbox.refresh))
    update = method(waited(AsyncSandbox.update))
    extend_timeout = method(waited(AsyncSandbox.extend_timeout))
    resume = method(waited(AsyncSandbox.resume))
    snapshot = method(waited_as(Snapshot, AsyncSandbox.snapshot))
    rollback = method(waited_as(_snapshot_if_any, AsyncSandbox.rollback))
    fork = method(waited_as(_sandbox, AsyncSandbox.fork))
    url = method(waited(AsyncSandbox.url))
    forward_port = method(entered(AsyncSandbox.forward_port))
    ssh_socket = method(entered(AsyncSandbox.ssh_socket))
    pause = method(waited(AsyncSandbox.pause))
    stop = method(waited(AsyncSandbox.stop))
    delete = method(waited(AsyncSandbox.delete))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        finish(self._inner.__aexit__(kind, error, trace))
