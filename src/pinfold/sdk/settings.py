"""The wire form of a sandbox's configuration, for every call that takes one."""

from collections.abc import Mapping

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB
from pinfold.sdk.values import Duration, Json, Size, milliseconds, present, size_in_bytes


def settings_body(
    *,
    vcpus: int | None,
    memory: Size | None,
    processes: int | None,
    timeout: Duration | None,
    env: Mapping[str, str] | None,
    tags: Mapping[str, str] | None,
    persistent: bool | None,
) -> Json:
    resources = present(
        vcpus=vcpus, memory=None if memory is None else _mebibytes(memory), processes=processes
    )
    return present(
        resources=resources or None,
        timeout=milliseconds(timeout, "timeout"),
        env=None if env is None else dict(env),
        tags=None if tags is None else dict(tags),
        persistent=persistent,
    )


def _mebibytes(memory: Size) -> int:
    if (size := size_in_bytes(memory)) < MIB:
        raise InvalidRequestError(f"memory is only {size} bytes. Give it a unit, as in 512M or 2G.")
    return -(-size // MIB)
