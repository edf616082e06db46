"""`create` and `fork`."""

from typing import Annotated

import typer

from pinfold.cli import network_options, options, source_options, storage_options
from pinfold.cli.completion import known
from pinfold.cli.connect import connect
from pinfold.cli.display import print_json
from pinfold.cli.drive_wait import when_drives_are_free
from pinfold.cli.engine_option import Engine, prepare_engine
from pinfold.cli.environment import gather_env
from pinfold.cli.reach import mention_previews
from pinfold.cli.secret_specs import parse_secrets
from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.sandbox.sync import Sandbox

NewName = Annotated[str | None, typer.Argument(metavar="NAME", help="Made up if you give none.")]
Timeout = Annotated[
    str | None,
    typer.Option(
        "--timeout",
        metavar="DURATION",
        parser=options.duration,
        help="Stop it after a time such as 1h. Unless set elsewhere, 5m.",
    ),
]


def register(app: typer.Typer) -> None:
    for command in (create, fork):
        app.command()(command)


def create(
    name: NewName = None,
    named: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The same as NAME.")
    ] = None,
    image: options.Image = None,
    runtime: options.Runtime = None,
    engine: Engine = None,
    vcpus: options.Vcpus = None,
    memory: options.Memory = None,
    processes: options.Processes = None,
    disk: storage_options.Disk = None,
    mounts: storage_options.Mounts = None,
    wait: storage_options.Wait = None,
    snapshot: storage_options.FromSnapshot = None,
    git: source_options.Git = None,
    revision: source_options.Revision = None,
    depth: source_options.Depth = None,
    tarball: source_options.Tarball = None,
    keep_snapshots: storage_options.KeepSnapshots = None,
    snapshot_expiration: storage_options.SnapshotExpiration = None,
    allow: network_options.Allow = None,
    deny: network_options.Deny = None,
    mode: network_options.Mode = None,
    policy_file: network_options.PolicyFile = None,
    secret_specs: network_options.Secrets = None,
    ports: network_options.Ports = None,
    private_previews: network_options.PrivatePreviews = None,
    timeout: Timeout = None,
    tags: options.Tags = None,
    env: options.Env = None,
    env_files: options.EnvFiles = None,
    as_json: options.AsJson = False,
) -> None:
    """Create a sandbox and print its name."""
    if name is not None and named not in (None, name):
        raise InvalidRequestError(f"Give one name, not both {name!r} and {named!r}.")
    drives, labels = storage_options.parse_mounts(mounts), options.parse_tags(tags)
    network = network_options.parse_policy(mode, allow, deny, policy_file)
    secrets = parse_secrets(secret_specs)
    source = source_options.parse_source(git, revision, depth, tarball)
    variables, client = gather_env(env, env_files), connect()
    prepare_engine(engine, image or runtime, client)

    def attempt() -> Sandbox:
        return Sandbox.create(
            named if name is None else name,
            image=image,
            runtime=runtime,
            engine=engine,
            snapshot=snapshot,
            source=source,
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            disk=disk,
            mounts=drives,
            keep_last_snapshots=storage_options.parse_count(keep_snapshots),
            snapshot_expiration=snapshot_expiration,
            timeout=timeout,
            network=network,
            secrets=secrets,
            ports=ports or None,
            private_previews=private_previews,
            tags=labels,
            env=variables,
            client=client,
        )

    _announce(when_drives_are_free(wait, attempt), as_json)


def fork(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="The sandbox to copy.", autocompletion=known.sandboxes
        ),
    ],
    name: NewName = None,
    last_snapshot: Annotated[
        bool,
        typer.Option("--last-snapshot", help="Copy its current snapshot, not its running files."),
    ] = False,
    vcpus: options.Vcpus = None,
    memory: options.Memory = None,
    processes: options.Processes = None,
    disk: storage_options.Disk = None,
    mounts: storage_options.Mounts = None,
    wait: storage_options.Wait = None,
    keep_snapshots: storage_options.KeepSnapshots = None,
    snapshot_expiration: storage_options.SnapshotExpiration = None,
    allow: network_options.Allow = None,
    deny: network_options.Deny = None,
    mode: network_options.Mode = None,
    policy_file: network_options.PolicyFile = None,
    secret_specs: network_options.Secrets = None,
    ports: network_options.Ports = None,
    private_previews: network_options.PrivatePreviews = None,
    timeout: Timeout = None,
    tags: options.Tags = None,
    env: options.Env = None,
    env_files: options.EnvFiles = None,
    as_json: options.AsJson = False,
) -> None:
    """Copy a sandbox and print the new one's name.

    The copy has the files and settings of SOURCE, but not its processes or its mounts. Options
    replace what it would inherit.
    """
    drives, labels = storage_options.parse_mounts(mounts), options.parse_tags(tags)
    network = network_options.parse_policy(mode, allow, deny, policy_file)
    secrets = parse_secrets(secret_specs)
    variables, original = gather_env(env, env_files), Sandbox.get(source, client=connect())

    def attempt() -> Sandbox:
        return original.fork(
            name,
            live=not last_snapshot,
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            disk=disk,
            mounts=drives,
            keep_last_snapshots=storage_options.parse_count(keep_snapshots),
            snapshot_expiration=snapshot_expiration,
            timeout=timeout,
            network=network,
            secrets=secrets,
            ports=ports or None,
            private_previews=private_previews,
            tags=labels,
            env=variables,
        )

    _announce(when_drives_are_free(wait, attempt), as_json)


def _announce(sandbox: Sandbox, as_json: bool) -> None:
    if as_json:
        print_json(sandbox.info.raw)
    else:
        print(sandbox.name)
    mention_previews(sandbox)
