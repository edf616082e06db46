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
    "pinfold.sdk.client",
    "pinfold.sdk.records",
    "pinfold.sdk.results",
    "pinfold.sdk.commands",
    "pinfold.sdk.files",
    "pinfold.sdk.sandbox",
    "pinfold.sdk.sync_sandbox",
    "pinfold.sdk.images",
    "pinfold.sdk.drive_records",
    "pinfold.sdk.drives",
    "pinfold.sdk.mounts",
    "pinfold.sdk.snapshots",
    "pinfold.sdk.storage",
    "pinfold.sdk.network",
    "pinfold.sdk.policy",
    "pinfold.sdk.ports",
    "pinfold.sdk.secrets",
    "pinfold.sdk.starting_files",
    "pinfold.sdk.users",
    "pinfold.sdk.groups",
    "pinfold.sdk.terminal",
    "pinfold.sdk.terminals",
    "pinfold.sdk.tokens",
    "pinfold.sdk.engines",
    "pinfold.sdk.events",
    "pinfold.sdk.audit",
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
    from pinfold.sdk.audit import AsyncAudit, Audit, AuditEntry
    from pinfold.sdk.client import Client
    from pinfold.sdk.commands import AsyncCommand, AsyncOutput, Command, Output
    from pinfold.sdk.drive_records import DriveChange, DriveDiff, DriveInfo, DriveVersion
    from pinfold.sdk.drives import AsyncDrive, Drive
    from pinfold.sdk.engines import AsyncEngines, EngineInfo, Engines
    from pinfold.sdk.events import AsyncEvents, Event, Events, LimitWarning
    from pinfold.sdk.files import AsyncFiles, FileInfo, Files
    from pinfold.sdk.groups import AsyncGroups, GroupInfo, Groups
    from pinfold.sdk.images import AsyncImages, ImageInfo, Images
    from pinfold.sdk.mounts import Mount
    from pinfold.sdk.network import AsyncNetwork, ConnectionInfo, Network, NetworkSuggestion
    from pinfold.sdk.policy import NetworkPolicy
    from pinfold.sdk.ports import LocalAddress
    from pinfold.sdk.records import CommandInfo, Reason, SandboxInfo, SessionInfo
    from pinfold.sdk.results import (
        Chunk,
        CommandFailedError,
        CommandInterruptedError,
        OutputDroppedError,
        OutputLimitError,
        Result,
    )
    from pinfold.sdk.sandbox import AsyncSandbox
    from pinfold.sdk.secrets import Secret
    from pinfold.sdk.snapshots import AsyncSnapshot, Snapshot, SnapshotInfo
    from pinfold.sdk.starting_files import GitSource, TarballSource
    from pinfold.sdk.storage import (
        AsyncStorage,
        Garbage,
        ItemUsage,
        ProjectUsage,
        Storage,
        StorageUsage,
    )
    from pinfold.sdk.sync_sandbox import Sandbox
    from pinfold.sdk.terminal import AsyncTerminal, Terminal, TerminalInfo
    from pinfold.sdk.terminals import AsyncTerminals, Terminals
    from pinfold.sdk.tokens import AsyncTokens, NewToken, TokenInfo, Tokens
    from pinfold.sdk.users import AsyncUsers, UserInfo, Users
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
