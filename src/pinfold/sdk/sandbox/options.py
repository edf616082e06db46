"""The wire form of a sandbox's configuration, for every call that takes one."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from pinfold.sdk.network.policy import NetworkPolicy, policy_body
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.storage.mounts import Mounts, mounts_body
from pinfold.sdk.values import (
    Duration,
    Json,
    Size,
    expiration_ms,
    mebibytes,
    milliseconds,
    present,
    size_in_bytes,
)

SnapshotCount: TypeAlias = int | Literal["all"]


def settings_body(
    *,
    vcpus: int | None,
    memory: Size | None,
    processes: int | None,
    disk: Size | None,
    timeout: Duration | None,
    env: Mapping[str, str] | None,
    tags: Mapping[str, str] | None,
    persistent: bool | None,
    mounts: Mounts | None,
    snapshot_expiration: Duration | None,
    keep_last_snapshots: SnapshotCount | None,
    network: NetworkPolicy | None,
    secrets: Sequence[Secret],
    ports: Sequence[int] | None,
    private_previews: bool | None,
) -> Json:
    resources = present(
        vcpus=vcpus,
        memory=None if memory is None else mebibytes(memory),
        processes=processes,
        diskBytes=None if disk is None else size_in_bytes(disk),
    )
    body = present(
        resources=resources or None,
        timeout=milliseconds(timeout, "timeout"),
        env=None if env is None else dict(env),
        tags=None if tags is None else dict(tags),
        persistent=persistent,
        mounts=None if mounts is None else mounts_body(mounts),
        snapshotExpiration=expiration_ms(snapshot_expiration, "snapshot_expiration"),
        networkPolicy=policy_body(network, secrets),
        ports=None if ports is None else [*ports],
        privatePreviews=private_previews,
    )
    if keep_last_snapshots == "all":
        body["keepLastSnapshots"] = None  # The one null that the API takes: it lifts the limit.
    elif keep_last_snapshots is not None:
        body["keepLastSnapshots"] = {"count": keep_last_snapshots}
    return body
