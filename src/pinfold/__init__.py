"""Self-hosted sandboxes for coding agents.

    with pinfold.Sandbox.create() as sandbox:
        print(sandbox.run(["node", "-v"]).stdout_text)

The names in `__all__` are the public, stable interface. Submodules are private, except where the
manual names one.
"""

# Confined helpers start often and import `pinfold.model`, so this file imports nothing until one
# of its names is used. Type checkers take any variable of this name to be true.
TYPE_CHECKING = False

__all__ = [
    "AsyncAudit",
    "AsyncCommand",
    "AsyncDrive",
    "AsyncEngines",
    "AsyncEvents",
    "AsyncFiles",
    "AsyncGroups",
    "AsyncImages",
    "AsyncNetwork",
    "AsyncOutput",
    "AsyncSandbox",
    "AsyncSnapshot",
    "AsyncStorage",
    "AsyncTerminal",
    "AsyncTerminals",
    "AsyncTokens",
    "AsyncUsers",
    "Audit",
    "AuditEntry",
    "AuthenticationError",
    "CapacityError",
    "Chunk",
    "Client",
    "Command",
    "CommandFailedError",
    "CommandInfo",
    "CommandInterruptedError",
    "ConflictError",
    "ConnectionInfo",
    "Drive",
    "DriveChange",
    "DriveDiff",
    "DriveInfo",
    "DriveVersion",
    "EngineInfo",
    "Engines",
    "Event",
    "Events",
    "ExecutableNotFoundError",
    "FileInfo",
    "Files",
    "ForbiddenError",
    "Garbage",
    "GitSource",
    "GroupInfo",
    "Groups",
    "ImageInfo",
    "Images",
    "InvalidRequestError",
    "ItemUsage",
    "LimitWarning",
    "LocalAddress",
    "Mount",
    "Network",
    "NetworkPolicy",
    "NetworkSuggestion",
    "NewToken",
    "NotFoundError",
    "Output",
    "OutputDroppedError",
    "OutputLimitError",
    "PinfoldError",
    "ProjectUsage",
    "Reason",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SandboxStoppedError",
    "Secret",
    "SessionInfo",
    "Snapshot",
    "SnapshotInfo",
    "Storage",
    "StorageFullError",
    "StorageUsage",
    "TarballSource",
    "Terminal",
    "TerminalInfo",
    "Terminals",
    "TokenInfo",
    "Tokens",
    "TooLargeError",
    "UnavailableError",
    "UserInfo",
    "Users",
]

_MODULES = (
    "pinfold.model.errors",
    "pinfold.sdk.transport.client",
    "pinfold.sdk.records",
    "pinfold.sdk.commands.results",
    "pinfold.sdk.commands.command",
    "pinfold.sdk.files.files",
    "pinfold.sdk.sandbox.sandbox",
    "pinfold.sdk.sandbox.sync",
    "pinfold.sdk.storage.images",
    "pinfold.sdk.storage.drive_records",
    "pinfold.sdk.storage.drives",
    "pinfold.sdk.storage.mounts",
    "pinfold.sdk.storage.snapshots",
    "pinfold.sdk.storage.usage",
    "pinfold.sdk.network.network",
    "pinfold.sdk.network.policy",
    "pinfold.sdk.network.ports",
    "pinfold.sdk.network.secrets",
    "pinfold.sdk.sandbox.sources",
    "pinfold.sdk.accounts.users",
    "pinfold.sdk.accounts.groups",
    "pinfold.sdk.terminals.terminal",
    "pinfold.sdk.terminals.terminals",
    "pinfold.sdk.admin.tokens",
    "pinfold.sdk.admin.engines",
    "pinfold.sdk.admin.events",
    "pinfold.sdk.admin.audit",
)

if TYPE_CHECKING:
    from pinfold.model.errors import (
        AuthenticationError,
        CapacityError,
        ConflictError,
        ExecutableNotFoundError,
        ForbiddenError,
        InvalidRequestError,
        NotFoundError,
        PinfoldError,
        SandboxStoppedError,
        StorageFullError,
        TooLargeError,
        UnavailableError,
    )
    from pinfold.sdk.accounts.groups import AsyncGroups, GroupInfo, Groups
    from pinfold.sdk.accounts.users import AsyncUsers, UserInfo, Users
    from pinfold.sdk.admin.audit import AsyncAudit, Audit, AuditEntry
    from pinfold.sdk.admin.engines import AsyncEngines, EngineInfo, Engines
    from pinfold.sdk.admin.events import AsyncEvents, Event, Events, LimitWarning
    from pinfold.sdk.admin.tokens import AsyncTokens, NewToken, TokenInfo, Tokens
    from pinfold.sdk.commands.command import AsyncCommand, AsyncOutput, Command, Output
    from pinfold.sdk.commands.results import (
        Chunk,
        CommandFailedError,
        CommandInterruptedError,
        OutputDroppedError,
        OutputLimitError,
        Result,
    )
    from pinfold.sdk.files.files import AsyncFiles, FileInfo, Files
    from pinfold.sdk.network.network import AsyncNetwork, ConnectionInfo, Network, NetworkSuggestion
    from pinfold.sdk.network.policy import NetworkPolicy
    from pinfold.sdk.network.ports import LocalAddress
    from pinfold.sdk.network.secrets import Secret
    from pinfold.sdk.records import CommandInfo, Reason, SessionInfo
    from pinfold.sdk.sandbox.options import SandboxInfo
    from pinfold.sdk.sandbox.sandbox import AsyncSandbox
    from pinfold.sdk.sandbox.sources import GitSource, TarballSource
    from pinfold.sdk.sandbox.sync import Sandbox
    from pinfold.sdk.storage.drive_records import DriveChange, DriveDiff, DriveInfo, DriveVersion
    from pinfold.sdk.storage.drives import AsyncDrive, Drive
    from pinfold.sdk.storage.images import AsyncImages, ImageInfo, Images
    from pinfold.sdk.storage.mounts import Mount
    from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot, SnapshotInfo
    from pinfold.sdk.storage.usage import (
        AsyncStorage,
        Garbage,
        ItemUsage,
        ProjectUsage,
        Storage,
        StorageUsage,
    )
    from pinfold.sdk.terminals.terminal import AsyncTerminal, Terminal, TerminalInfo
    from pinfold.sdk.terminals.terminals import AsyncTerminals, Terminals
    from pinfold.sdk.transport.client import Client
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            from importlib import import_module

            for module in map(import_module, _MODULES):
                if hasattr(module, name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'pinfold' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
