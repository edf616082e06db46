"""Builds the image of a project's dev container, or makes a ready sandbox of it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import Unpack, final

from pinfold.model.errors import PinfoldError
from pinfold.sdk.builds.records import BuildEvent
from pinfold.sdk.devcontainers.building import build_environment
from pinfold.sdk.devcontainers.definition import read_definition
from pinfold.sdk.devcontainers.environment import COMMAND_TIMEOUT, Show
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.options import SandboxSettings, takes_options
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.images import ImageInfo
from pinfold.sdk.transport.api import Api
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited, waited_as
from pinfold.sdk.values import Duration, StrPath, strings

# Create commands often need a repository, as `pre-commit install` does. The user's own stays here,
# since its history and its remotes' URLs may hold secrets. One that a drive brings is left alone.
_COMMIT = """
command -v git >/dev/null && [ ! -e .git ] || exit 0
git -c init.defaultBranch=main init -q && git -c core.safecrlf=false add --all --force &&
    git -c user.name=Pinfold -c user.email=agent@pinfold.invalid -c core.hooksPath=/dev/null \\
        -c gc.auto=0 commit -q --allow-empty --no-gpg-sign -m Baseline
"""


@final
class AsyncDevContainers:
    """Uses the devcontainer.json of the project in `directory`, or its `file`, relative to that.

    Nothing in it runs on this machine, and nothing outside `directory` is read. An unsupported
    property is refused unless `ignore` names it. If it has `${localEnv:...}`, you must give
    `local_env`, where a variable that is missing counts as unset.
    """

    @staticmethod
    async def build_image(
        directory: StrPath,
        *,
        name: str,
        file: StrPath | None = None,
        ignore: Collection[str] = (),
        local_env: Mapping[str, str] | None = None,
        network: NetworkPolicy | None = None,
        secrets: Sequence[Secret] = (),
        engine: str | None = None,
        no_cache: bool = False,
        progress: Callable[[BuildEvent], object] | None = None,
        client: Client | None = None,
    ) -> ImageInfo:
        """Build an image with its user, folder and variables, but no files and no commands run.

        A variable that is made from `local_env` is left out. The rest is as in `Images.build`.
        """
        definition = read_definition(directory, file, strings(ignore, "ignore"))
        environment = await build_environment(
            definition,
            name=name,
            local_env=local_env,
            show=progress or (lambda _: None),
            client=client,
            network=network,
            secrets=secrets,
            engine=engine,
            no_cache=no_cache,
        )
        return environment.image

    @staticmethod
    @takes_options
    async def create_sandbox(
        directory: StrPath,
        name: str | None = None,
        *,
        file: StrPath | None = None,
        ignore: Collection[str] = (),
        local_env: Mapping[str, str] | None = None,
        exclude: Sequence[str] = (),
        include: Sequence[str] = (),
        engine: str | None = None,
        progress: Callable[[BuildEvent], object] | None = None,
        wait: Duration = 0,
        client: Client | None = None,
        **settings: Unpack[SandboxSettings],
    ) -> AsyncSandbox:
        """Build its image if need be, and make a sandbox with a copy of the files in `directory`.

        The build and the copy get neither what git ignores nor secrets such as `.env`, unless
        `include` names them. `exclude` has more .gitignore patterns to leave out.

        This returns once the create commands have ended, and the start commands have begun. If
        one fails, the sandbox is deleted, and the error has `details["output"]`. `settings` are
        as in `Sandbox.create`, and win over the file. The network's apply to the build too.
        """
        # `from pinfold import *` must not load these, which are slow to import.
        from pinfold.workspace.environment import is_sent_by
        from pinfold.workspace.transfer import Transfers

        show, backend = progress or (lambda _: None), Api.of(client).backend
        definition = read_definition(directory, file, strings(ignore, "ignore"))
        exclude, include = strings(exclude, "exclude"), strings(include, "include")
        with TemporaryDirectory(prefix="pinfold-", ignore_cleanup_errors=True) as state:
            transfers = Transfers(state)
            choose = partial(transfers.plan, definition.root, excludes=exclude, include=include)
            plan = await backend.offload(choose)
            for path, reason in plan.held_back:
                show(BuildEvent("warning", f"Holding back {path}: {reason}."))
            environment = await build_environment(
                definition,
                name=f"devcontainer-{definition.id}",
                local_env=local_env,
                show=show,
                client=client,
                is_sent=is_sent_by(plan),
                network=settings.get("network"),
                secrets=settings.get("secrets", ()),
                engine=engine,
            )
            image, settings = environment.image.name, environment.settings(settings)
            sandbox = await AsyncSandbox.create(
                name, image=image, engine=engine, wait=wait, client=client, **settings
            )
            try:
                await _copy(partial(transfers.archive, plan), sandbox, environment.directory, show)
                await environment.run_create_commands(sandbox, show)
                await environment.add_start_commands(sandbox)
            except BaseException:
                with backend.shielded(), suppress(PinfoldError):
                    await sandbox.delete()
                raise
        return sandbox


async def _copy(
    archive: Callable[[], Iterator[bytes]], sandbox: AsyncSandbox, directory: str, show: Show
) -> None:
    show(BuildEvent("step", f"Copying the project to {directory}, less what git ignores"))
    await sandbox.files._send(directory, archive, sudo=False)
    done = await sandbox.run(["/bin/sh", "-c", _COMMIT], cwd=directory, timeout=COMMAND_TIMEOUT)
    if done.exit_code:
        show(BuildEvent("warning", f"The copy has no commit: {done.stderr_text[-500:].strip()}"))


@final
class DevContainers:
    """Uses the devcontainer.json of the project in `directory`, or its `file`, relative to that.

    Nothing in it runs on this machine, and nothing outside `directory` is read. An unsupported
    property is refused unless `ignore` names it. If it has `${localEnv:...}`, you must give
    `local_env`, where a variable that is missing counts as unset.
    """

    build_image = static(waited(AsyncDevContainers.build_image))
    create_sandbox = static(waited_as(Sandbox, AsyncDevContainers.create_sandbox))
