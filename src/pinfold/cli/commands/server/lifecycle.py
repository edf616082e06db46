"""The `setup`, `serve`, `server` and `doctor` commands set up, run and check the server."""

import gc
import os
import signal
from pathlib import Path
from typing import Annotated, Literal

from pinfold.cli.commands.server.logs import logs, start_logging
from pinfold.cli.operator import background, service
from pinfold.cli.operator.privilege import become_root, can_serve
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import Group, option
from pinfold.cli.output.display import notify, print_json
from pinfold.model.errors import UnavailableError
from pinfold.model.home import RunningServer, current_home, find_server, setting_variables

_NOT_RUNNING = 3
"""The exit code of `status` when there is no server, as with `systemctl status`."""


def setup(
    user: Annotated[
        str | None, option("--user USER", "Give this account a token too, for its own project.")
    ] = None,
    project: Annotated[
        str | None, option("--project NAME", "Confine --user to this project, whatever it had.")
    ] = None,
    rebuild_images: Annotated[
        bool, option("--rebuild-images", "Build the images again, from fresh packages.")
    ] = False,
    engine: Annotated[
        Literal["container", "microvm"] | None,
        option("--engine", "With microvm, also install QEMU and a kernel, and try KVM."),
    ] = None,
    try_kvm: Annotated[
        bool, option("--try-kvm", "Try KVM without asking, even if that may take the machine down.")
    ] = False,
    pausing: Annotated[
        bool, option("--pausing", "Also fetch CRIU, and prove that containers can pause.")
    ] = False,
    as_service: Annotated[
        bool, option("--service", "Install a systemd unit, to run the server now and at each boot.")
    ] = False,
) -> None:
    """Prepare this machine: start the server, build the built-in images, and give you a token."""
    become_root(current_home())
    from pinfold.cli.operator.setup import set_up

    set_up(
        current_home(),
        user,
        project=project,
        rebuild_images=rebuild_images,
        microvm=engine == "microvm",
        try_kvm=try_kvm,
        pausing=pausing,
        as_service=as_service,
    )


def serve(
    log_to_file: Annotated[
        bool, option("--log-to-file", "Log to the file that `pinfold server logs` reads.")
    ] = False,
    allow_plain_http: Annotated[
        bool, option("--allow-plain-http", "Listen beyond loopback even without TLS.")
    ] = False,
) -> int:
    """Run the server in the foreground."""
    home = current_home()
    become_root(home)
    if allow_plain_http:
        os.environ["PINFOLD_SERVER__ALLOW_PLAIN_HTTP"] = "true"
    gc.disable()  # Collecting would take a fifth of the start-up. The server enables it again.
    from pinfold.admin.home import prepare_home
    from pinfold.admin.installation import AlreadyServedError
    from pinfold.server.process.serve import serve as run_server

    prepare_home(home)
    start_logging(home, to_file=log_to_file)
    try:
        run_server(home)
    except AlreadyServedError as error:
        notify(error.message)
        return background.ALREADY_SERVED
    return 0


def doctor(as_json: AsJson = False) -> int:
    """Check this machine, and name each missing prerequisite with its fix."""
    from pinfold.cli.operator.doctor import examine, show

    checks = examine(current_home())
    show(checks, as_json=as_json)
    return int(any(check.fix and check.required for check in checks))


def start() -> None:
    """Start the server, unless it is running."""
    home = current_home()
    if server := find_server(home):
        background.require_answer(home, server)
    else:
        become_root(home)
        server = background.start_server(home)
    print(f"The server {_whereabouts(server)}")
    if setting_variables(os.environ):
        _mention_drift(home)


def stop(
    sandboxes: Annotated[
        bool, option("--sandboxes", "Stop the running sandboxes too, saving their files.")
    ] = False,
) -> None:
    """Stop the server. Sandboxes keep running, and the next server adopts them."""
    home = current_home()
    if not (sandboxes or find_server(home) or service.is_service(home)):
        print("The server is not running.")
        return
    become_root(home)
    guests = home / "run" / "guests"
    if sandboxes and any(guests.glob("*")):
        background.start_server(home)  # Only a server can save their files.
    stopped = background.stop_server(home, signal.SIGUSR1 if sandboxes else signal.SIGTERM)
    print("The server has stopped." if stopped else "The server is not running.")
    if running := len(list(guests.glob("*"))):
        print(
            f"Sandboxes still running: {running}. Their timeouts wait for the next server; "
            "`pinfold server stop --sandboxes` stops them."
        )


def restart() -> None:
    """Stop the server and start another, as after an upgrade. Sandboxes keep running."""
    home = current_home()
    become_root(home)
    from pinfold.cli.operator.drift import replacing_server

    with replacing_server(home):
        background.stop_server(home, signal.SIGTERM)
        print(f"The server {_whereabouts(background.start_server(home))}")


def status(as_json: AsJson = False) -> int:
    """Say whether the server is running. Exits with 3 if it is not, and 1 if it does not answer."""
    home = current_home()
    server = find_server(home)
    unit = service.unit_name(home) if service.is_service(home) else None
    code, silence = 0 if server else _NOT_RUNNING, None
    try:
        if server:
            background.require_answer(home, server)
    except UnavailableError as error:
        code, silence = 1, error.message
    if as_json:
        facts = {name: server and getattr(server, name) for name in ("pid", "url", "public_url")}
        state = {"running": bool(server), "answers": not code}
        print_json({**state, **facts, "home": str(home), "service": unit})
        return code
    if silence:
        print(silence)
    elif server:
        print(f"The server of {home} {_whereabouts(server)}")
        _mention_drift(home)
    else:
        print(f"The server of {home} is not running. `pinfold server start` starts it.")
    if unit:
        print(service.describe(home))
    return code


def _whereabouts(server: RunningServer) -> str:
    public = f" and {server.public_url}" if server.public_url else ""
    return f"is running at {server.url}{public} (pid {server.pid})."


def _mention_drift(home: Path) -> None:
    if can_serve():
        from pinfold.cli.operator.drift import drift

        for note in drift(home):
            notify(note)


server = Group("Manage the server in the background.", start, stop, restart, status, logs)
