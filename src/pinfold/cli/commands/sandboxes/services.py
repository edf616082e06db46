"""The `service` commands keep programs running in a sandbox, in every session."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Literal, NamedTuple

from pinfold.cli.commands.sandboxes.processes import shown_argv
from pinfold.cli.commands.sandboxes.shared import get_sandbox, open_sandbox
from pinfold.cli.options import known
from pinfold.cli.options.common import AsJson, AsJsonLines, AsUser, Cwd, Env, EnvFiles, Name, Sudo
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import (
    ago,
    notify,
    print_record,
    print_records,
    print_stderr,
    printable,
)
from pinfold.cli.output.outcome import UsageError, for_each
from pinfold.cli.output.stdio import ScreenedOutput
from pinfold.model.errors import ForbiddenError, PinfoldError
from pinfold.model.io.variables import gather_env
from pinfold.sdk.commands.services import ServiceInfo
from pinfold.sdk.sandbox.sync_sandbox import Sandbox

ServiceName = Annotated[
    str,
    argument("SERVICE", "The name of the service, such as web.", complete_within=known.services),
]


class WaitFlags(NamedTuple):
    """These flags say how `add` and `restart` wait for the service."""

    no_wait: Annotated[bool, option("--no-wait", "Return before it is ready.")] = False
    timeout: Annotated[
        str | None, option("--timeout DURATION", "Wait this long for it to be ready, not 1m.")
    ] = None


def add(
    name: Name,
    service: ServiceName,
    argv: Annotated[
        list[str] | None,
        argument(
            "COMMAND",
            "The program and its arguments, after --. By default, the image's ENTRYPOINT and CMD.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        option(
            "--port PORT",
            "Count it as ready once this port listens. The image's program has the image's only "
            "exposed port, unless this is 0.",
            min=0,
            max=65535,
        ),
    ] = None,
    preview: Annotated[bool, option("--preview", "Give its port a preview URL.")] = False,
    env: Env = None,
    env_files: EnvFiles = None,
    cwd: Cwd = None,
    sudo: Sudo = False,
    user: AsUser = None,
    restart: Annotated[
        Literal["always", "on-failure", "never"],
        option("--restart", "Choose after which exits it starts again. The default is always."),
    ] = "always",
    stop_signal: Annotated[
        str | None, option("--stop-signal SIGNAL", "Stop it with this signal, not TERM.")
    ] = None,
    grace: Annotated[
        str | None, option("--grace DURATION", "Give it this long to exit at a stop, not 10s.")
    ] = None,
    replace: Annotated[bool, option("--replace", "Replace a service of this name.")] = False,
    *,
    waiting: WaitFlags,
    as_json: AsJson = False,
) -> None:
    """Run a program now and in every later session, and wait until it is ready.

    If it exits before it is ready, its output is shown and it is not added. Without --port, it must
    stay in the foreground. Services start in the order in which they were added.

    Try: pinfold service add NAME web --port 3000 --preview -- npm run dev
    """
    if preview and (port == 0 or (argv and not port)):
        raise UsageError("--preview needs --port.")
    sandbox = open_sandbox(name)
    with showing_output():
        added = sandbox.services.add(
            service,
            argv,
            port=port,
            env=gather_env(env, env_files),
            cwd=cwd,
            user=user,
            sudo=sudo,
            restart=restart,
            stop_signal=stop_signal,
            grace=grace,
            replace=replace,
            wait=not waiting.no_wait,
            timeout=waiting.timeout,
        )
    print_record(added, f"{added.name} is {added.status}", as_json)
    if added.port:
        _mention_port(sandbox, added.port, expose=preview)
    elif preview:
        raise UsageError("The image does not say which port to preview. Add --replace --port PORT.")


def _mention_port(sandbox: Sandbox, port: int, *, expose: bool) -> None:
    ports = sandbox.refresh().ports
    if expose and port not in ports:
        ports = sandbox.update(ports=[*ports, port]).ports
    if port not in ports:
        notify(f"Port {port} has no preview. `pinfold preview {sandbox.name} {port}` gives it one.")
        return
    with suppress(ForbiddenError):  # A narrow token gets no link to a private preview.
        notify(f"Port {port} is at {sandbox.url(port)}")


@contextmanager
def showing_output() -> Iterator[None]:
    """Print the last lines of a service that the block has waited for in vain."""
    try:
        yield
    except PinfoldError as error:
        for line in str(error.details.get("output", "")).splitlines():
            print_stderr(printable(line.expandtabs()))
        if error.code == "service_exists":
            error.message = f"{error.message.removesuffix('.')} with --replace."
        raise


def ls(name: Name, as_json: AsJson = False) -> None:
    """List a sandbox's services, in the order in which they start."""
    services = get_sandbox(name).services.list()
    headings = ("SERVICE", "STATUS", "PORT", "STARTED", "RESTARTS", "USER", "COMMAND")
    print_records(services, headings, _row, as_json)
    for each in () if as_json else services:
        if each.failure and each.status != "ready":
            notify(f"{each.name} failed. {each.failure.message}")


def _row(info: ServiceInfo) -> tuple[object, ...]:
    return (
        info.name,
        info.status,
        info.port,
        info.started_at and ago(info.started_at),
        info.restarts,
        "root" if info.sudo else info.user or "",
        shown_argv(info.argv),
    )


def logs(
    name: Name,
    service: ServiceName,
    follow: Annotated[
        bool, option("--follow -f", "Keep printing, through restarts and later sessions.")
    ] = False,
    tail: Annotated[
        int | None, option("--tail -n N", "Start at the last N lines.", min=0, max=10_000)
    ] = None,
    as_json: AsJsonLines = False,
) -> None:
    """Print the output of a service's latest runs, keeping stdout and stderr apart."""
    screened, is_mid_line = ScreenedOutput(), False
    for entry in get_sandbox(name).services.logs(service, follow=follow, tail=tail):
        if as_json:
            print(json.dumps(entry.raw), flush=True)
        elif entry.stream == "notice":
            if is_mid_line:
                print_stderr("")
            notify(entry.text)
        else:
            screened.write("stdout" if entry.stream == "stdout" else "stderr", entry.text.encode())
        is_mid_line = not as_json and entry.stream != "notice" and not entry.text.endswith("\n")


def restart(name: Name, service: ServiceName, waiting: WaitFlags, as_json: AsJson = False) -> None:
    """Stop a service gracefully, start it again, and wait until it is ready."""
    with showing_output():
        info = open_sandbox(name).services.restart(
            service, wait=not waiting.no_wait, timeout=waiting.timeout
        )
    print_record(info, f"{info.name} is {info.status}", as_json)


def rm(
    name: Name,
    services: Annotated[
        list[str], argument("SERVICE", "The services to remove.", complete_within=known.services)
    ],
) -> int:
    """Stop services gracefully, and remove them with their logs. Their ports' previews stay."""
    return for_each(services, get_sandbox(name).services.remove)


service = Group("Keep programs running in a sandbox, in every session.", add, ls, logs, restart, rm)
