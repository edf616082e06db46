"""Makes a named image of a sandbox's files."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pinfold.control.concurrency import KeyedLocks
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.storage.image_maker import ImageMaker
from pinfold.control.storage.images import Images, NamedImage
from pinfold.control.storage.snapshots import Snapshots
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.records import BaseImage, Sandbox


@dataclass(frozen=True, slots=True)
class SettingChanges:
    """These are the settings in which a new image differs from the one below the sandbox."""

    user: str | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] | None = None
    """It takes the place of both the entrypoint and the `CMD`."""

    def applied_to(self, config: ImageConfig) -> ImageConfig:
        kept = [each for each in config.env if each.partition("=")[0] not in self.env]
        env = (*kept, *(f"{name}={value}" for name, value in self.env.items()))
        user, cwd = self.user or config.user, self.cwd or config.cwd
        config = dataclasses.replace(config, user=user, cwd=cwd, env=env)
        if self.command is not None:
            config = dataclasses.replace(config, entrypoint=(), cmd=tuple(self.command))
        # What could not be read back must not be stored.
        return ImageConfig.from_oci(config.to_oci(), author=config.author)


@dataclass(frozen=True, slots=True)
class Committer:
    """Commits a running sandbox's files as they are, or a stopped one's snapshot."""

    _images: Images
    _maker: ImageMaker
    _snapshots: Snapshots
    _sandboxes: Sandboxes
    _turns: KeyedLocks = field(default_factory=KeyedLocks)
    """A sandbox has one commit at a time, since each keeps a copy that no quota counts."""

    async def commit(
        self, project: str, sandbox_name: str, name: str, changes: SettingChanges
    ) -> NamedImage:
        """Make the image. It gets none of the sandbox's variables, since any may be a secret."""
        self._images.check_name(project, name)
        async with self._turns.hold(project, sandbox_name), contextlib.AsyncExitStack() as held:
            async with self._sandboxes.settled(project, sandbox_name) as sandbox:
                if sandbox.status == "running":
                    session = self._sandboxes.session_of(sandbox)
                    base = BaseImage(session.image_name, session.image_digest)
                    await held.enter_async_context(self._images.pinned(project, base))
                    copy = self._snapshots.copy_running(session)
                    volume: str | None = (await held.enter_async_context(copy))[0]
                elif sandbox.snapshot_id and self._has_saved(sandbox, sandbox.snapshot_id):
                    pinned = self._snapshots.pinned(project, sandbox.snapshot_id)
                    snapshot = await held.enter_async_context(pinned)
                    base = BaseImage(snapshot.image_name, snapshot.image_digest)
                    volume = snapshot.volume
                else:
                    raise InvalidRequestError(
                        f"The sandbox {sandbox_name!r} has stopped, and was not persistent, so its "
                        "files are gone. Commit a sandbox while it runs, or a persistent one."
                    )
            config = changes.applied_to(self._images.get(base.digest).config)
            return await self._maker.from_layer(
                project, name, base, volume, sandbox.config.engine, config, of_sandbox=True
            )

    def _has_saved(self, sandbox: Sandbox, snapshot_id: str) -> bool:
        """Say whether a stopped sandbox's snapshot is more than the one that it was made from."""
        if sandbox.config.persistent:
            return True
        return self._snapshots.get(sandbox.project, snapshot_id).sandbox_id == sandbox.id
