"""The `create` and `fork` commands make a sandbox."""

from functools import partial
from typing import Annotated

from pinfold.cli.commands.sandboxes.shared import get_sandbox, when_drives_are_free
from pinfold.cli.connect import connect
from pinfold.cli.options import known
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import argument, option, without
from pinfold.cli.options.devcontainer import DevContainerFlags
from pinfold.cli.options.engine import prepare_engine
from pinfold.cli.options.sandbox import STARTING_FILES, SandboxFlags
from pinfold.cli.output.display import print_record
from pinfold.cli.output.hints import mention_previews
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.sdk.sandbox.sync_sandbox import Sandbox

NewName = Annotated[
    str | None, argument("NAME", "What to call the new sandbox. By default, a name is made up.")
]


def create(
    name: NewName = None,
    named: Annotated[str | None, option("--name NAME", "Give NAME as a flag instead.")] = None,
    run_entrypoint: Annotated[
        bool,
        option(
            "--run-entrypoint",
            "Run the image's ENTRYPOINT and CMD as the service main, and wait until it is ready.",
        ),
    ] = False,
    *,
    flags: SandboxFlags,
    project: DevContainerFlags,
    as_json: AsJson = False,
) -> None:
    """Create a sandbox and print its name.

    The preview URL of each --port goes to stderr, with its token if previews are private.

    The network flags can be combined. Without --allow, --network or --policy, a --deny or a
    --secret is added to the policy that the sandbox would otherwise get.

    With --devcontainer, the image is built if need be, DIR is copied in, and the create and start
    commands are run. Secrets such as .env, and what git ignores, stay here. The flags win over the
    file, and its previews are private.
    """
    if name is not None and named not in (None, name):
        raise InvalidRequestError(f"Give one name, not both {name!r} and {named!r}.")
    name, options = named if name is None else name, flags.options()
    if project.devcontainer:
        from pinfold.cli.changes.devcontainers import create_sandbox_of, trusted_definition

        if run_entrypoint or any(getattr(flags, each) for each in STARTING_FILES):
            raise UsageError(
                "A dev container has its own image, files and commands. Give no other."
            )
        make = partial(create_sandbox_of, trusted_definition(project), project, name)
    else:
        project.require_none()
        make = partial(Sandbox.create, name, run_entrypoint=run_entrypoint)
    prepare_engine(flags.engine, flags.image or flags.runtime, client := connect())
    attempt = partial(make, client=client, **options)
    _announce(sandbox := when_drives_are_free(flags.wait, attempt), as_json)
    if run_entrypoint:
        from pinfold.cli.commands.sandboxes.services import showing_output

        with showing_output():
            sandbox.services.wait_until_ready("main")


def fork(
    source: Annotated[str, argument("SOURCE", "The sandbox to copy.", known.sandboxes)],
    name: NewName = None,
    last_snapshot: Annotated[
        bool, option("--last-snapshot", "Copy its current snapshot, not its files as they are now.")
    ] = False,
    with_memory: Annotated[
        bool, option("--with-memory", "Copy its processes too. It must be pausable.")
    ] = False,
    *,
    flags: Annotated[SandboxFlags, without("engine", *STARTING_FILES)],
    as_json: AsJson = False,
) -> None:
    """Copy a sandbox and print the new one's name.

    The copy has the files and settings of SOURCE, but no mounts, unless --with-memory keeps the
    read-only ones. Flags replace what it would inherit: --allow, --network and --policy replace its
    secrets too.
    """
    if with_memory and last_snapshot:
        raise UsageError(
            "--with-memory copies the sandbox as it is now. Leave out --last-snapshot."
        )
    options: SandboxSettings = flags.options()
    copy = partial(get_sandbox(source).fork, live=not last_snapshot, with_memory=with_memory)
    attempt = partial(copy, name, **options)
    _announce(when_drives_are_free(flags.wait, attempt), as_json)


def _announce(sandbox: Sandbox, as_json: bool) -> None:
    print_record(sandbox.info, sandbox.name, as_json)
    mention_previews(sandbox)
