"""The runner turns a layer and a step into the next layer."""

from pinfold.control.builds.dockerfile.steps import Copy, MakeDirectory, Run, Step
from pinfold.control.builds.steps.caches import Caches
from pinfold.control.builds.steps.copy import Copies
from pinfold.control.builds.steps.job import Job, Layer, StepFailedError
from pinfold.control.builds.steps.run import Runs
from pinfold.control.builds.steps.sandboxes import StepSandboxes
from pinfold.control.builds.steps.tools import Tools
from pinfold.control.network.egress import Egress
from pinfold.control.storage.drives import Drives
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.guest.building import Placement, place
from pinfold.host.machine import Host
from pinfold.model.errors import InvalidRequestError, NotFoundError, SandboxStoppedError


class StepRunner:
    """Carries out steps. One serves all builds, which is how they take turns at a locked cache."""

    def __init__(self, host: Host, reclaimer: Reclaimer, egress: Egress, drives: Drives) -> None:
        self._sandboxes = sandboxes = StepSandboxes(host, reclaimer, egress)
        self._runs = Runs(host, reclaimer, egress, sandboxes, Caches(host, reclaimer, drives))
        self._copies = Copies(sandboxes, Tools(sandboxes, egress))

    async def run(self, job: Job, step: Step, layer: Layer, volume: str) -> None:
        """Make `volume`, which the caller has pinned, from `layer` with the step's changes.

        The volume is left unsealed, and no sandbox uses it any more. After a failure it holds what
        the step had done, if it was made at all. Raises StepFailedError or StorageFullError.
        """
        try:
            if isinstance(step, Run):
                await self._runs.run(job, step, layer, volume)
            elif isinstance(step, Copy):
                await self._copies.copy(job, step, layer, volume)
            else:
                await self._make_directory(job, step, layer, volume)
        except StepFailedError:
            raise
        except (InvalidRequestError, NotFoundError) as error:
            raise StepFailedError(error.message) from None
        except SandboxStoppedError:
            raise StepFailedError(
                "The step's sandbox died. It may have run out of memory."
            ) from None

    async def _make_directory(
        self, job: Job, step: MakeDirectory, layer: Layer, volume: str
    ) -> None:
        path = step.path.rstrip("/") + "/"
        async with self._sandboxes.changing(job, layer, volume) as sandbox:
            try:
                await place(sandbox.guest, Placement(path, step.user, staging=True), b"")
            except InvalidRequestError:
                # As in Docker, root stands in for a user whom the image does not have yet.
                await place(sandbox.guest, Placement(path, staging=True), b"")
