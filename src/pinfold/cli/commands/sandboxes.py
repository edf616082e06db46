"""`create`, `ls`, `extend`, `stop` and `rm`."""

from collections.abc import Callable
from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.connect import connect
from pinfold.cli.display import ago, complain, print_json, print_table, until
from pinfold.cli.environment import gather_env
from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.model.units import format_size
from pinfold.sdk.records import SandboxInfo
from pinfold.sdk.sync_sandbox import Sandbox


def register(app: typer.Typer) -> None:
    for command in (create, ls, extend, stop, rm):
        app.command()(command)


def create(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Made up if you give none.")
    ] = None,
    named: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The same as NAME.")
    ] = None,
    image: options.Image = None,
    runtime: options.Runtime = None,
    vcpus: options.Vcpus = None,
    memory: options.Memory = None,
    processes: options.Processes = None,
    timeout: Annotated[
        str | None,
        typer.Option(
            "--timeout",
            metavar="DURATION",
            parser=options.duration,
            help="Stop it after a time such as 1h. Unless the server says otherwise, 5m.",
        ),
    ] = None,
    tags: options.Tags = None,
    env: options.Env = None,
    env_files: options.EnvFiles = None,
    as_json: options.AsJson = False,
) -> None:
    """Create a sandbox and print its name."""
    if name is not None and named not in (None, name):
        raise InvalidRequestError(f"Give one name, not both {name!r} and {named!r}.")
    sandbox = Sandbox.create(
        named if name is None else name,
        image=image,
        runtime=runtime,
        vcpus=vcpus,
        memory=memory,
        processes=processes,
        timeout=timeout,
        tags=options.parse_tags(tags),
        env=gather_env(env, env_files),
        client=connect(),
    )
    if as_json:
        print_json(sandbox.info.raw)
    else:
        print(sandbox.name)


def ls(
    prefix: Annotated[
        str | None, typer.Option("--prefix", metavar="TEXT", help="Only names that start so.")
    ] = None,
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="KEY=VALUE", help="Only those with this tag. Repeatable."),
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the names.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List sandboxes."""
    found = Sandbox.list(prefix=prefix, tags=options.parse_tags(tags), client=connect())
    if as_json:
        print_json([sandbox.info.raw for sandbox in found])
    elif quiet:
        for sandbox in found:
            print(sandbox.name)
    else:
        headings = ("NAME", "STATUS", "IMAGE", "CPUS", "MEMORY", "CREATED", "STOPS IN", "TAGS")
        print_table(headings, (_row(sandbox.info) for sandbox in found))


def _row(info: SandboxInfo) -> tuple[str, ...]:
    return (
        info.name,
        info.status,
        info.runtime or info.image or "",
        str(info.vcpus),
        format_size(info.memory),
        ago(info.created_at),
        until(info.expires_at) if info.expires_at and info.status == "running" else "",
        " ".join(f"{key}={value}" for key, value in info.tags.items()),
    )


def extend(
    name: options.Name,
    duration: Annotated[str, typer.Argument(metavar="DURATION", help="Such as 30m.")],
    as_json: options.AsJson = False,
) -> None:
    """Let a sandbox run for longer before it stops."""
    session = Sandbox.get(name, client=connect()).extend_timeout(duration)
    if as_json:
        print_json(session.raw)
    elif session.expires_at:
        print(f"{name} stops in {until(session.expires_at)}.")


def stop(names: options.Names) -> int:
    """Stop sandboxes, ending every process in them."""
    return _for_each(names, Sandbox.stop, missing_ok=False)


def rm(
    names: options.Names,
    force: Annotated[bool, typer.Option("--force", "-f", help="Ignore missing ones.")] = False,
) -> int:
    """Stop sandboxes and remove them."""
    return _for_each(names, Sandbox.delete, missing_ok=force)


def _for_each(names: list[str], act: Callable[[Sandbox], object], *, missing_ok: bool) -> int:
    """A name that fails does not spare those after it."""
    client, exit_code = connect(), 0
    for name in dict.fromkeys(names):
        try:
            act(Sandbox.get(name, client=client))
        except PinfoldError as error:
            if not (missing_ok and isinstance(error, NotFoundError)):
                complain(error.message if name in error.message else f"{name}: {error.message}")
                exit_code = 1
    return exit_code
