"""`run` and `exec`."""

import re
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from pinfold.cli import network_options, options, source_options, stdio, storage_options
from pinfold.cli.attached import Event, catching_signals, signalled, stand_in
from pinfold.cli.busy import mention_waits
from pinfold.cli.connect import connect
from pinfold.cli.drive_wait import when_drives_are_free
from pinfold.cli.endings import mention_ending, mention_full_drives
from pinfold.cli.engine_option import Engine, prepare_engine
from pinfold.cli.environment import gather_env
from pinfold.cli.plain_exec import plain_exec
from pinfold.cli.reach import mention_previews, mention_refusals
from pinfold.cli.secret_specs import parse_secrets
from pinfold.cli.terminal.keys import DEFAULT_DETACH_KEY
from pinfold.cli.terminal.options import Clipboard, Cwd, DetachKey, Interactive, Tty
from pinfold.cli.throwaway import throwaway
from pinfold.model.errors import CapacityError, ConflictError
from pinfold.sdk.sandbox.sync import Sandbox

Argv = Annotated[
    list[str],
    typer.Argument(metavar="COMMAND", help="After --, a program and its arguments. No shell."),
]
Timeout = Annotated[
    str | None,
    typer.Option(
        "--timeout",
        metavar="DURATION",
        parser=options.duration,
        help="Kill the command, and all that it started, after a time such as 10m.",
    ),
]
NoStdin = Annotated[bool, typer.Option("--no-stdin", "-n", help="Leave stdin unread.")]

_ENDED_BY_CALLER = (129, 130, 141, 143)
"""SIGHUP, SIGINT, SIGPIPE and SIGTERM. Other high codes are failures: git exits with 128."""


def register(app: typer.Typer) -> None:
    app.command("run", cls=_EndsInProgram)(run)
    app.command("exec", cls=_EndsInProgram)(execute)


def run(
    argv: Argv,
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
    cwd: Cwd = None,
    sudo: options.Sudo = False,
    no_stdin: NoStdin = False,
    tty: Tty = False,
    interactive: Interactive = False,
    clipboard: Clipboard = False,
) -> int:
    """Run a command in a new sandbox, then remove the sandbox.

    What it wrote to a drive is committed by the time this exits, even if the command failed.
    """
    variables, labels = gather_env(env, env_files), options.parse_tags(tags)
    network = network_options.parse_policy(mode, allow, deny, policy_file)
    secrets = parse_secrets(secret_specs)
    source = source_options.parse_source(git, revision, depth, tarball)
    drives, client = storage_options.parse_mounts(mounts), connect()
    prepare_engine(engine, image or runtime, client)
    launch = _Launch(argv, variables, cwd, sudo, timeout, no_stdin, clipboard)

    def create(name: str) -> Sandbox:
        return Sandbox.create(
            name,
            image=image,
            runtime=runtime,
            engine=engine,
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            snapshot=snapshot,
            source=source,
            disk=disk,
            mounts=drives,
            keep_last_snapshots=storage_options.parse_count(keep_snapshots),
            snapshot_expiration=snapshot_expiration,
            network=network,
            secrets=secrets,
            ports=ports or None,
            private_previews=private_previews,
            tags=labels,
            persistent=False,
            client=client,
        )

    def attempt() -> int:
        with catching_signals() as events:
            mention_waits(client, unless=lambda: not events.empty())
            try:
                with throwaway(client, create) as sandbox:
                    mention_previews(sandbox)
                    if tty:
                        code = signalled(events) or launch.in_terminal(sandbox, None)
                    else:
                        code = launch.on_our_streams(sandbox, events)
                    if code and code not in _ENDED_BY_CALLER:
                        mention_refusals(sandbox)
                    return code
            except (CapacityError, ConflictError):
                # A signal that came during a refused attempt must end the wait.
                if early := signalled(events):
                    return early
                raise

    exit_code = when_drives_are_free(wait, attempt)
    if drives and 0 < exit_code < 128:  # Higher ones are signals, whose cause is already known.
        mention_full_drives(drives.values(), client)
    return exit_code


def execute(
    name: options.Name,
    argv: Argv,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print the command's id and leave it running.")
    ] = False,
    timeout: Timeout = None,
    env: options.Env = None,
    env_files: options.EnvFiles = None,
    cwd: Cwd = None,
    sudo: options.Sudo = False,
    user: options.AsUser = None,
    no_stdin: NoStdin = False,
    tty: Tty = False,
    interactive: Interactive = False,
    clipboard: Clipboard = False,
    detach_key: DetachKey = DEFAULT_DETACH_KEY,
) -> int:
    """Run a command in an existing sandbox."""
    if not detach and not tty:
        return plain_exec(
            name,
            argv,
            env=env,
            env_files=env_files,
            cwd=cwd,
            user=user,
            timeout=timeout,
            sudo=sudo,
            no_stdin=no_stdin,
            clipboard=clipboard,
        )
    variables = gather_env(env, env_files)
    sandbox = mention_ending(Sandbox.get(name, client=connect()))
    sandbox = sandbox if user is None else sandbox.as_user(user)
    launch = _Launch(argv, variables, cwd, sudo, timeout, no_stdin, clipboard)
    if detach:
        print(launch.detached(sandbox, tty=tty))
        return 0
    return launch.in_terminal(sandbox, detach_key)


@dataclass(frozen=True, slots=True)
class _Launch:
    """Terminals are imported only when one is asked for: most commands need none."""

    argv: list[str]
    env: dict[str, str] | None
    cwd: str | None
    sudo: bool
    timeout: str | None
    no_stdin: bool
    clipboard: bool

    def on_our_streams(self, sandbox: Sandbox, events: SimpleQueue[Event]) -> int:
        stdin = None if self.no_stdin else stdio.stdin_chunks()
        stream = sandbox.stream(self.argv, stdin=stdin, **self._options)
        return stand_in(stream, events, clipboard=self.clipboard)

    def in_terminal(self, sandbox: Sandbox, detach_key: str | None) -> int:
        """Without a `detach_key`, the sandbox ends with this process."""
        from pinfold.cli.terminal.launch import attend, start_terminal

        return attend(
            start_terminal(sandbox, self.argv, **self._options),
            sandbox.name if detach_key else None,
            clipboard=self.clipboard,
            detach_key=detach_key or "none",
            stdin=not self.no_stdin,
        )

    def detached(self, sandbox: Sandbox, *, tty: bool) -> str:
        if not tty:
            return sandbox.start(self.argv, **self._options).id
        from pinfold.cli.terminal.launch import start_terminal

        return start_terminal(sandbox, self.argv, **self._options).id

    @property
    def _options(self) -> dict[str, Any]:
        return {"env": self.env, "cwd": self.cwd, "sudo": self.sudo, "timeout": self.timeout}


class _EndsInProgram(TyperCommand):
    """Whatever follows the program's name is the program's, even if `--` was left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        takes_value = {spelling for flag in flags if not flag.is_flag for spelling in flag.opts}
        positionals_left = len(self.params) - len(flags)
        index = 0
        while index < len(args) and args[index] != "--":
            if not args[index].startswith("-") and not (positionals_left := positionals_left - 1):
                return super().parse_args(ctx, [*args[:index], "--", *args[index:]])
            index += 2 if re.sub("^-[ditn]+(?=.)", "-", args[index]) in takes_value else 1
        return super().parse_args(ctx, args)
