"""Declares the options of a new sandbox, and the state that is saved of a session."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, Literal, TypeVar, Unpack, cast, final

from agents.sandbox.session import BaseSandboxClientOptions, SandboxSessionState
from pydantic import BeforeValidator, ConfigDict, Field, InstanceOf
from pydantic.fields import FieldInfo

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.options import SandboxOptions
from pinfold.sdk.sandbox.sources import GitSource, TarballSource
from pinfold.sdk.storage.drives import AsyncDrive, Drive
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot
from pinfold.sdk.values import Duration, present

VERSION = 1
NAME_PREFIX = "openai-agents-"
SENSITIVE = ("env", "network", "secrets", "source")
"""The options that may hold a credential, and so are never saved."""
T = TypeVar("T", bound=BaseSandboxClientOptions)


def _as_seconds(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else value


def _as_mount(value: object) -> object:
    return Mount(value) if isinstance(value, str | Drive | AsyncDrive) else value


def _as_id(value: object) -> object:
    return value.id if isinstance(value, Snapshot | AsyncSnapshot) else value


_Duration = Annotated[float | str, BeforeValidator(_as_seconds)]


class ClientOptions(SandboxOptions, total=False):
    """These are the keywords of `PinfoldSandboxClientOptions`: a sandbox's options, and its own."""

    secrets: Sequence[Secret] | None  # type: ignore[misc]
    type: Literal["pinfold"]
    wait: Duration
    """How long to wait for a drive that another sandbox holds. By default it does not wait."""
    workspace_persistence: Literal["tar", "snapshot"]
    """How the workspace is saved. By default it is a tar."""


def _with_every_sandbox_option(model: type[T]) -> type[T]:
    """Give `model` a field for each of the `SandboxOptions` that it does not spell out.

    Such a field is saved only if it has a value, since an earlier release refuses unknown ones.
    """
    for name, annotation in SandboxOptions.__annotations__.items():
        if name not in model.model_fields:
            unset = Field(default=None, exclude_if=lambda value: value is None)
            # Pydantic would save a timedelta as text, such as PT10M, which no option takes.
            savable: Any = Annotated[annotation, BeforeValidator(_as_seconds)]
            model.model_fields[name] = FieldInfo.from_annotated_attribute(savable, unset)
    model.model_rebuild(force=True)
    return model


@final
@_with_every_sandbox_option
class PinfoldSandboxClientOptions(BaseSandboxClientOptions):
    """Holds the options of `Sandbox.create`, less the name, and says how the workspace is saved.

    `timeout` is how long the sandbox outlives a process that dies: an open session extends it.
    """

    # A misspelt option may have been a restriction, and a wrong value may be a credential.
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    # These are spelled out to fix their positions and saved forms. A new option needs no line.
    type: Literal["pinfold"] = "pinfold"
    image: str | None = None
    runtime: str | None = None
    snapshot: Annotated[str | None, BeforeValidator(_as_id)] = None
    source: InstanceOf[GitSource] | InstanceOf[TarballSource] | None = None
    vcpus: int | None = None
    memory: int | str | None = None
    processes: int | None = None
    disk: int | str | None = None
    timeout: _Duration | None = None
    env: Mapping[str, str] | None = Field(default=None, repr=False)
    tags: Mapping[str, str] | None = None
    persistent: bool | None = None
    mounts: Mapping[str, Annotated[Mount, BeforeValidator(_as_mount)]] | None = None
    snapshot_expiration: _Duration | None = None
    keep_last_snapshots: int | Literal["all"] | None = None
    network: NetworkPolicy | None = None
    secrets: tuple[Secret, ...] | None = None
    ports: tuple[int, ...] | None = None
    private_previews: bool | None = None
    wait: _Duration = 0.0
    workspace_persistence: Literal["tar", "snapshot"] = "tar"

    def __init__(self, *values: Any, **options: Unpack[ClientOptions]) -> None:
        """Take the options by keyword, or in the order of the fields after `type`."""
        super().__init__(*values, **options)


def given(options: PinfoldSandboxClientOptions) -> dict[str, Any]:
    """Return the options that the caller set."""
    return {name: value for name, value in options if name in options.model_fields_set}


def sandbox_options(
    options: PinfoldSandboxClientOptions, withheld: dict[str, Any]
) -> SandboxOptions:
    """Pick the options that are the SDK's, and put back those that saved state leaves out."""
    shared = {name: value for name, value in options if name in SandboxOptions.__annotations__}
    return cast(SandboxOptions, present(**shared) | withheld)


@final
class PinfoldSandboxSessionState(SandboxSessionState):
    """Holds what is saved of a session, to find its sandbox again or make another like it.

    It holds no token, and none of the options that may hold a credential.
    """

    type: Literal["pinfold"] = "pinfold"
    version: Literal[1] = 1
    server: str
    sandbox_name: str
    deleted: bool = False
    options: PinfoldSandboxClientOptions
    withheld: tuple[str, ...] = ()
    """The names of the options that were given, and are left out of `options`."""


def require_known_version(version: object, what: str) -> None:
    if version != VERSION:
        raise InvalidRequestError(
            f"{what} has format {version!r}, and this Pinfold reads format {VERSION}. "
            "If a newer one wrote it, upgrade."
        )
