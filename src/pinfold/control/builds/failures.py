"""Keeps the files of a step that failed as a snapshot, and says how to get a shell in them."""

import shlex
from dataclasses import dataclass

from pinfold.control.builds.dockerfile.steps import Run, Step
from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.events import notices
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.snapshots import Snapshots, mark_deleted
from pinfold.host.machine import Host
from pinfold.model.egress.policy import without_secrets
from pinfold.model.machine.images import Image
from pinfold.model.records import BaseImage, SandboxConfig, Snapshot, new_id
from pinfold.model.units import DAY_MS, now_ms

_KEPT_MS = DAY_MS
_ROOT = ("", "0", "root")


@dataclass(frozen=True, slots=True)
class FailedSteps:
    """Keeps one snapshot for each name whose latest build failed."""

    _catalog: Catalog
    _host: Host
    _reclaimer: Reclaimer
    _snapshots: Snapshots

    async def keep(
        self, project: str, name: str, base: BaseImage, volume: str, config: SandboxConfig
    ) -> Snapshot:
        await self._host.seal_volume(volume, "layer")
        snapshot_id, now = new_id("snap"), now_ms()
        snapshot = Snapshot(
            id=snapshot_id,
            project=project,
            sandbox_id=None,
            sandbox_name=None,
            session_id="",
            parent_id=None,
            root_id=snapshot_id,
            method="manual",
            region=config.region,
            image_name=base.name,
            image_digest=base.digest,
            volume=volume,
            size_bytes=await self._host.volumes.size(volume),
            expiration_ms=_KEPT_MS,
            created_at=now,
            updated_at=now,
            last_used_at=now,
            engine=config.engine,
            network=without_secrets(config.network),
            label=_label(name),
        )

        def replace(tables: Transaction) -> None:
            self._delete(tables, project, name)
            tables.snapshots.insert(snapshot)
            tables.notices.append(notices.of_snapshot("snapshot.created", snapshot))

        await self._reclaimer.commit(replace)
        return snapshot

    async def forget(self, project: str, name: str) -> None:
        if any(each.volume for each in self._catalog.read.snapshots.all(**_of(project, name))):
            await self._reclaimer.commit(lambda tables: self._delete(tables, project, name))

    def _delete(self, tables: Transaction, project: str, name: str) -> None:
        for each in tables.snapshots.all(**_of(project, name)):
            if not self._snapshots.is_needed(tables, each):
                mark_deleted(tables, each)


def _label(name: str) -> str:
    return f"failed build of {name}"


def _of(project: str, name: str) -> dict[str, object]:
    """Select a name's failures. No sandbox's snapshot is among them, whatever its label."""
    return {"project": project, "label": _label(name), "method": "manual", "session_id": ""}


def shell_command(snapshot: Snapshot, image: Image, step: Step) -> str:
    """Return the command that gives a shell with a step's files, user, directory and variables."""
    words, shell = ["pinfold", "run", "--tty", "--from-snapshot", snapshot.id], ["sh"]
    if isinstance(step, Run):
        words += ["--cwd", step.cwd] if step.cwd != image.cwd else []
        for name, value in step.env:
            # The flag takes no other names, and nor would the shell.
            if image.env.get(name) != value and name.isascii() and name.isidentifier():
                words += ["--env", f"{name}={value}"]
        user, usual = step.user.partition(":")[0], image.user.partition(":")[0]
        if user != usual:
            words += [] if usual in _ROOT else ["--sudo"]
            if user not in _ROOT and not user.isdecimal():
                shell = ["su", "-m", "-s", "/bin/sh", "--", user]
    return shlex.join([*words, "--", *shell])
