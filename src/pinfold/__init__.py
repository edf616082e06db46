"""Self-hosted sandboxes for coding agents.

    with pinfold.Sandbox.create() as sandbox:
        print(sandbox.run(["node", "-v"]).stdout_text)

The names in `__all__` are the public, stable interface. Submodules are private, except where the
manual names one.
"""

# Confined helpers start often and import `pinfold.model`, so this file imports nothing until one
# of its names is used. Type checkers take any variable of this name to be true.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from pinfold.model.errors import AuthenticationError as AuthenticationError
    from pinfold.model.errors import CapacityError as CapacityError
    from pinfold.model.errors import ConflictError as ConflictError
    from pinfold.model.errors import ExecutableNotFoundError as ExecutableNotFoundError
    from pinfold.model.errors import ForbiddenError as ForbiddenError
    from pinfold.model.errors import InvalidRequestError as InvalidRequestError
    from pinfold.model.errors import NotFoundError as NotFoundError
    from pinfold.model.errors import PinfoldError as PinfoldError
    from pinfold.model.errors import ProcessesLostWarning as ProcessesLostWarning
    from pinfold.model.errors import SandboxPausedError as SandboxPausedError
    from pinfold.model.errors import SandboxStoppedError as SandboxStoppedError
    from pinfold.model.errors import StorageFullError as StorageFullError
    from pinfold.model.errors import TooLargeError as TooLargeError
    from pinfold.model.errors import UnavailableError as UnavailableError
    from pinfold.model.interpreter.records import CodeError as CodeError
    from pinfold.model.interpreter.records import CodeResult as CodeResult
    from pinfold.model.interpreter.records import Execution as Execution
    from pinfold.model.interpreter.records import KernelError as KernelError
    from pinfold.model.interpreter.records import KernelInfo as KernelInfo
    from pinfold.model.interpreter.records import StateLoss as StateLoss
    from pinfold.model.interpreter.records import Table as Table
    from pinfold.sdk.accounts.groups import AsyncGroups as AsyncGroups
    from pinfold.sdk.accounts.groups import GroupInfo as GroupInfo
    from pinfold.sdk.accounts.groups import Groups as Groups
    from pinfold.sdk.accounts.users import AsyncUsers as AsyncUsers
    from pinfold.sdk.accounts.users import UserInfo as UserInfo
    from pinfold.sdk.accounts.users import Users as Users
    from pinfold.sdk.admin.audit import AsyncAudit as AsyncAudit
    from pinfold.sdk.admin.audit import Audit as Audit
    from pinfold.sdk.admin.audit import AuditEntry as AuditEntry
    from pinfold.sdk.admin.engines import AsyncEngines as AsyncEngines
    from pinfold.sdk.admin.engines import EngineInfo as EngineInfo
    from pinfold.sdk.admin.engines import Engines as Engines
    from pinfold.sdk.admin.events import AsyncEvents as AsyncEvents
    from pinfold.sdk.admin.events import Event as Event
    from pinfold.sdk.admin.events import Events as Events
    from pinfold.sdk.admin.events import LimitWarning as LimitWarning
    from pinfold.sdk.admin.tokens import AsyncTokens as AsyncTokens
    from pinfold.sdk.admin.tokens import NewToken as NewToken
    from pinfold.sdk.admin.tokens import TokenInfo as TokenInfo
    from pinfold.sdk.admin.tokens import Tokens as Tokens
    from pinfold.sdk.builds.records import BuildError as BuildError
    from pinfold.sdk.builds.records import BuildEvent as BuildEvent
    from pinfold.sdk.commands.command import AsyncCommand as AsyncCommand
    from pinfold.sdk.commands.command import AsyncOutput as AsyncOutput
    from pinfold.sdk.commands.command import Command as Command
    from pinfold.sdk.commands.command import Output as Output
    from pinfold.sdk.commands.results import Chunk as Chunk
    from pinfold.sdk.commands.results import CommandFailedError as CommandFailedError
    from pinfold.sdk.commands.results import CommandInterruptedError as CommandInterruptedError
    from pinfold.sdk.commands.results import OutputDroppedError as OutputDroppedError
    from pinfold.sdk.commands.results import OutputLimitError as OutputLimitError
    from pinfold.sdk.commands.results import Result as Result
    from pinfold.sdk.commands.services import AsyncServices as AsyncServices
    from pinfold.sdk.commands.services import ServiceInfo as ServiceInfo
    from pinfold.sdk.commands.services import ServiceLogEntry as ServiceLogEntry
    from pinfold.sdk.commands.services import Services as Services
    from pinfold.sdk.files.operations import AsyncFiles as AsyncFiles
    from pinfold.sdk.files.operations import FileInfo as FileInfo
    from pinfold.sdk.files.operations import Files as Files
    from pinfold.sdk.files.watching import AsyncWatch as AsyncWatch
    from pinfold.sdk.files.watching import FileChange as FileChange
    from pinfold.sdk.files.watching import Watch as Watch
    from pinfold.sdk.kernels import AsyncKernels as AsyncKernels
    from pinfold.sdk.kernels import Kernels as Kernels
    from pinfold.sdk.network.egress import AsyncNetwork as AsyncNetwork
    from pinfold.sdk.network.egress import ConnectionInfo as ConnectionInfo
    from pinfold.sdk.network.egress import Network as Network
    from pinfold.sdk.network.egress import NetworkSuggestion as NetworkSuggestion
    from pinfold.sdk.network.policy import NetworkPolicy as NetworkPolicy
    from pinfold.sdk.network.ports import LocalAddress as LocalAddress
    from pinfold.sdk.network.secrets import Secret as Secret
    from pinfold.sdk.records import CommandInfo as CommandInfo
    from pinfold.sdk.records import Reason as Reason
    from pinfold.sdk.records import SessionInfo as SessionInfo
    from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox as AsyncSandbox
    from pinfold.sdk.sandbox.options import SandboxInfo as SandboxInfo
    from pinfold.sdk.sandbox.sources import GitSource as GitSource
    from pinfold.sdk.sandbox.sources import TarballSource as TarballSource
    from pinfold.sdk.sandbox.sync_sandbox import Sandbox as Sandbox
    from pinfold.sdk.storage.drives import AsyncDrive as AsyncDrive
    from pinfold.sdk.storage.drives import Drive as Drive
    from pinfold.sdk.storage.drives import DriveChange as DriveChange
    from pinfold.sdk.storage.drives import DriveDiff as DriveDiff
    from pinfold.sdk.storage.drives import DriveInfo as DriveInfo
    from pinfold.sdk.storage.drives import DriveVersion as DriveVersion
    from pinfold.sdk.storage.images import AsyncImages as AsyncImages
    from pinfold.sdk.storage.images import ImageDetails as ImageDetails
    from pinfold.sdk.storage.images import ImageHealthcheck as ImageHealthcheck
    from pinfold.sdk.storage.images import ImageInfo as ImageInfo
    from pinfold.sdk.storage.images import Images as Images
    from pinfold.sdk.storage.mounts import Mount as Mount
    from pinfold.sdk.storage.snapshots import AsyncSnapshot as AsyncSnapshot
    from pinfold.sdk.storage.snapshots import Snapshot as Snapshot
    from pinfold.sdk.storage.snapshots import SnapshotInfo as SnapshotInfo
    from pinfold.sdk.storage.usage import AsyncStorage as AsyncStorage
    from pinfold.sdk.storage.usage import Garbage as Garbage
    from pinfold.sdk.storage.usage import ItemUsage as ItemUsage
    from pinfold.sdk.storage.usage import ProjectUsage as ProjectUsage
    from pinfold.sdk.storage.usage import Storage as Storage
    from pinfold.sdk.storage.usage import StorageUsage as StorageUsage
    from pinfold.sdk.terminals.terminal import AsyncTerminal as AsyncTerminal
    from pinfold.sdk.terminals.terminal import AsyncTerminals as AsyncTerminals
    from pinfold.sdk.terminals.terminal import Terminal as Terminal
    from pinfold.sdk.terminals.terminal import TerminalInfo as TerminalInfo
    from pinfold.sdk.terminals.terminal import Terminals as Terminals
    from pinfold.sdk.transport.client import Client as Client
    from pinfold.workspace.devcontainers import AsyncDevContainers as AsyncDevContainers
    from pinfold.workspace.devcontainers import DevContainers as DevContainers

_NAMES_BY_MODULE = {
    "pinfold.model.errors": (
        "AuthenticationError CapacityError ConflictError ExecutableNotFoundError ForbiddenError "
        "InvalidRequestError NotFoundError PinfoldError ProcessesLostWarning SandboxPausedError "
        "SandboxStoppedError StorageFullError TooLargeError UnavailableError"
    ),
    "pinfold.model.interpreter.records": (
        "CodeError CodeResult Execution KernelError KernelInfo StateLoss Table"
    ),
    "pinfold.sdk.accounts.groups": "AsyncGroups GroupInfo Groups",
    "pinfold.sdk.accounts.users": "AsyncUsers UserInfo Users",
    "pinfold.sdk.admin.audit": "AsyncAudit Audit AuditEntry",
    "pinfold.sdk.admin.engines": "AsyncEngines EngineInfo Engines",
    "pinfold.sdk.admin.events": "AsyncEvents Event Events LimitWarning",
    "pinfold.sdk.admin.tokens": "AsyncTokens NewToken TokenInfo Tokens",
    "pinfold.sdk.builds.records": "BuildError BuildEvent",
    "pinfold.sdk.commands.command": "AsyncCommand AsyncOutput Command Output",
    "pinfold.sdk.commands.results": (
        "Chunk CommandFailedError CommandInterruptedError OutputDroppedError OutputLimitError "
        "Result"
    ),
    "pinfold.sdk.commands.services": "AsyncServices ServiceInfo ServiceLogEntry Services",
    "pinfold.sdk.files.operations": "AsyncFiles FileInfo Files",
    "pinfold.sdk.files.watching": "AsyncWatch FileChange Watch",
    "pinfold.sdk.kernels": "AsyncKernels Kernels",
    "pinfold.sdk.network.egress": "AsyncNetwork ConnectionInfo Network NetworkSuggestion",
    "pinfold.sdk.network.policy": "NetworkPolicy",
    "pinfold.sdk.network.ports": "LocalAddress",
    "pinfold.sdk.network.secrets": "Secret",
    "pinfold.sdk.records": "CommandInfo Reason SessionInfo",
    "pinfold.sdk.sandbox.options": "SandboxInfo",
    "pinfold.sdk.sandbox.async_sandbox": "AsyncSandbox",
    "pinfold.sdk.sandbox.sources": "GitSource TarballSource",
    "pinfold.sdk.sandbox.sync_sandbox": "Sandbox",
    "pinfold.sdk.storage.drives": "AsyncDrive Drive DriveChange DriveDiff DriveInfo DriveVersion",
    "pinfold.sdk.storage.images": "AsyncImages ImageDetails ImageHealthcheck ImageInfo Images",
    "pinfold.sdk.storage.mounts": "Mount",
    "pinfold.sdk.storage.snapshots": "AsyncSnapshot Snapshot SnapshotInfo",
    "pinfold.sdk.storage.usage": (
        "AsyncStorage Garbage ItemUsage ProjectUsage Storage StorageUsage"
    ),
    "pinfold.sdk.terminals.terminal": (
        "AsyncTerminal AsyncTerminals Terminal TerminalInfo Terminals"
    ),
    "pinfold.sdk.transport.client": "Client",
    "pinfold.workspace.devcontainers": "AsyncDevContainers DevContainers",
}
"""The same names as above, for run time. A test holds the two lists together."""

if not TYPE_CHECKING:
    _MODULES = {name: path for path, names in _NAMES_BY_MODULE.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'pinfold' has no attribute {name!r}")
        from importlib import import_module

        return globals().setdefault(name, getattr(import_module(_MODULES[name]), name))

    def __dir__() -> list[str]:
        return list(__all__)
