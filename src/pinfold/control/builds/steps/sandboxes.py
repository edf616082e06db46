"""Boots the throwaway sandboxes in which steps are carried out.

Such a session is never bound and never recorded. So nothing of a session's own is written into its
layer, and it ends by itself when the server does.
"""

import asyncio
import contextlib
import operator
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pinfold.control.builds.steps.job import Job, Layer, StepFailedError
from pinfold.control.network.egress import Egress, suggest
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.cancellation import uninterrupted
from pinfold.host.engines.container.staging import MOUNT_POINTS
from pinfold.host.engines.contract import Instance
from pinfold.host.guest.link import Guest
from pinfold.host.machine import Host
from pinfold.host.threads import in_thread
from pinfold.model.errors import NotFoundError, PinfoldError, StorageFullError
from pinfold.model.machine.images import Image
from pinfold.model.records import BaseImage, Mount, Sandbox, new_id
from pinfold.model.units import KIB, format_size, now_ms

HOSTNAME = "build"
WORK = "/dev/.build"
"""A step's inputs lie here. /dev is in memory, so the layer needs no mount point for them."""
CONTEXT = f"{WORK}/context"
_DISK_CHECK_S = 0.5
_GRACE_BYTES = 256 * KIB
"""Mounting an overlay, and deleting through one, write a little."""


class Share(NamedTuple):
    """A share is a volume that a step's sandbox gets, in the way of a drive."""

    volume: str
    path: str
    writable: bool = False


@dataclass(frozen=True, slots=True)
class StepSandbox:
    """This is a running sandbox of one step."""

    instance: Instance
    image: Image
    cas: str
    """The certificates that its programs must trust to get through the gateway, if any."""

    @property
    def guest(self) -> Guest:
        return self.instance.guest


@dataclass(frozen=True, slots=True)
class StepSandboxes:
    """Boots sandboxes with a job's engine, limits and policy, and always destroys them."""

    _host: Host
    _reclaimer: Reclaimer
    _egress: Egress

    @contextlib.asynccontextmanager
    async def changing(
        self,
        job: Job,
        layer: Layer,
        volume: str,
        shares: Sequence[Share] = (),
        *,
        online: bool = False,
    ) -> AsyncIterator[StepSandbox]:
        """Make `volume` a copy of `layer`, and run a sandbox on it during the block.

        Unless it is `online`, its gateway has no policy, and so refuses everything.
        """
        host, config, name = self._host, job.config, new_id("sbx")
        limit = host.layer_limit(config.engine, config.resources.disk_bytes)
        if layer.volume:
            await host.volumes.clone(layer.volume, volume, limit_bytes=limit)
        else:
            await host.create_volume(volume, "layer", limit_bytes=limit)
        mounts = [
            Mount("", name, name, "", each.path, each.volume, name if each.writable else None)
            for each in shares
        ]
        instance = await host.boot(
            name,
            image=layer.image.digest,
            volume=volume,
            engine=config.engine,
            resources=config.resources,
            mounts=mounts,
            build_hostname=HOSTNAME,
        )
        written = [volume, *(each.volume for each in shares if each.writable)]
        watch = asyncio.create_task(self._kill_when_full(instance, written))
        try:
            if mounts:
                await host.attach(instance, mounts, user="0:0", claim=False)
            cas = await self._connect(job, name, layer.image) if online else ""
            yield StepSandbox(instance, host.images.get(layer.image.digest), cas)
        except PinfoldError as error:
            is_full = watch.done() or isinstance(error, StorageFullError)
            if is_full or await self._have_outgrown(written, limit, layer):
                raise self._full(job) from None
            if online and isinstance(error, StepFailedError):
                raise await self._with_refusals(job, name, error) from None
            raise
        finally:
            watch.cancel()
            await uninterrupted(host.destroy(name, instance))
        was_killed = watch.done() and not watch.cancelled()
        if was_killed or await self._have_outgrown(written, limit, layer):
            raise self._full(job)

    @contextlib.asynccontextmanager
    async def reading(
        self, job: Job, layer: Layer, *, online: bool = False
    ) -> AsyncIterator[StepSandbox]:
        """Run a sandbox on a copy of `layer` during the block, and then drop the copy."""
        async with (
            self._reclaimer.new_volume() as volume,
            self.changing(job, layer, volume, online=online) as sandbox,
        ):
            yield sandbox

    def added_mount_points(self, layer: Layer) -> frozenset[str]:
        return frozenset(MOUNT_POINTS) - self._host.images.top_names(layer.image.digest)

    async def _connect(self, job: Job, name: str, image: BaseImage) -> str:
        """Give the gateway the job's policy, and return the CAs that the sandbox must trust."""
        authority, now = await in_thread(self._egress.new_authority, name), now_ms()
        draft = Sandbox(
            id=name,
            project=job.project,
            name=HOSTNAME,
            config=job.config,
            authority=authority,
            image_name=image.name,
            image_digest=image.digest,
            cwd="/",
            status="running",
            session_id=name,
            created_at=now,
            updated_at=now,
            status_updated_at=now,
        )
        await self._egress.apply(name, draft)
        return self._egress.private_cas(draft)

    async def _with_refusals(self, job: Job, name: str, error: StepFailedError) -> StepFailedError:
        """Add what the gateway refused, as no log outlives the step and TLS gives no reason."""
        hosts, _ = suggest(await self._host.network.connections(name), job.config.network)
        if not hosts and (refusal := await self._egress.last_refusal(name)):
            error.message += f" {refusal}"
        error.refused = tuple(hosts)
        return error

    async def _kill_when_full(self, instance: Instance, written: Sequence[str]) -> None:
        """Do for a step what the supervisor does for recorded sessions."""
        volumes = self._host.volumes
        while True:
            await asyncio.sleep(_DISK_CHECK_S)
            with contextlib.suppress(NotFoundError):
                over = [await volumes.over_limit(each) for each in written]
                if any(over) or volumes.room().level == "critical":
                    instance.kill()
                    return

    async def _have_outgrown(self, written: Sequence[str], limit: int, layer: Layer) -> bool:
        """Measure what a step wrote if the kernel did not, since it may end between two checks."""
        volumes = self._host.volumes
        if volumes.report().kernel_limits:
            return False
        # A cached layer may come from a build with more disk, and is then refused only if it grows.
        inherited = await volumes.size(layer.volume, exact=True) if layer.volume else 0
        limits = [max(limit, inherited + _GRACE_BYTES), *(limit for _ in written[1:])]
        sizes = [await volumes.size(each, exact=True) for each in written]
        return any(map(operator.gt, sizes, limits))

    def _full(self, job: Job) -> StorageFullError:
        if self._host.volumes.room().level == "critical":
            return StorageFullError("The server's disk is full. Free some space, then try again.")
        limit = format_size(job.config.resources.disk_bytes)
        return StorageFullError(
            f"The step's files, or those of a cache mount, grew past the build's disk limit of "
            f"{limit}. Write less, or give the build more disk."
        )
