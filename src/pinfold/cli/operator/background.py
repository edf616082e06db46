"""Starts and stops a server in the background, through its systemd service if it has one."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from pinfold.cli.operator import service
from pinfold.cli.operator.privilege import (
    NETWORK_SETTINGS,
    pinfold_argv,
    require_server_package,
    with_sudo,
)
from pinfold.cli.output.display import notify
from pinfold.model.errors import UnavailableError
from pinfold.model.home import (
    RunningServer,
    current_home,
    find_server,
    marker_path,
    setting_variables,
)
from pinfold.sdk.transport.api import NO_ANSWER
from pinfold.sdk.transport.backends.contract import TICK_SECONDS, UnresponsiveError
from pinfold.sdk.transport.backends.origin import Origin
from pinfold.sdk.transport.watchdog import Watchdog, check_health

ALREADY_SERVED = 75
"""The exit code of `pinfold serve` when another server has the home."""
_START_TIMEOUT_S = 300
_STOP_TIMEOUT_S = 300
_SYSTEM_SETTINGS = ("PATH", "HOME", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "XDG_CONFIG_HOME")


def log_path(home: Path) -> Path:
    return home / "logs" / "server.log"


def ensure_local_server() -> None:
    """Start the server of PINFOLD_HOME, or raise with instructions if sudo needs a password."""
    home = current_home()
    require_server_package()
    for note in service.ignored_variables(home):
        notify(note)
    if not os.geteuid():
        start_server(home)
        return
    if not (home / "config.toml").exists():
        raise UnavailableError(
            f"Pinfold is not set up in {home}. Run `pinfold setup`, or `pinfold login URL` to use "
            "a server elsewhere."
        )
    command = with_sudo(home, "server", "start", interactive=False)
    if command is None:
        raise UnavailableError(
            "The local server is not running, and starting it needs root. "
            "Run `pinfold server start`, which asks for sudo."
        )
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise UnavailableError(result.stderr.strip().removeprefix("pinfold: "))


def start_server(home: Path) -> RunningServer:
    """Start the server unless one is running, and return once it takes requests. Needs root."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    process = None
    while not (server := find_server(home)):
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"The server has not started in {_START_TIMEOUT_S} s. See `pinfold server logs`."
            )
        # Another server may hold the home's lock while it starts or stops, so keep trying.
        if service.is_service(home):
            service.start_service(home)
        elif process is None or process.poll() == ALREADY_SERVED:
            process, stderr_log = _launch(home)
        elif process.returncode is not None:
            lines = stderr_log.read_text(errors="replace").strip().splitlines() or ["no message"]
            raise UnavailableError(
                f"The server did not start. {lines[-1].removeprefix('pinfold: ')}"
            )
        time.sleep(0.02)
    if process and process.pid != server.pid:
        # Ours lost the race and is still loading. It would take the home once the winner stops.
        process.kill()
        process.wait()
    return server


def require_answer(home: Path, server: RunningServer) -> None:
    """Raise unless the server answers: a process that exists may be suspended or stuck."""
    origin = Origin.parse(server.url)
    try:
        check_health(origin, Watchdog(origin, home))
    except UnresponsiveError as error:
        raise UnavailableError(str(error), code=NO_ANSWER) from None


def stop_server(home: Path, signal_number: int) -> bool:
    """Signal the server and wait for its exit, or kill it if it hangs. Needs root.

    Return False if no server was running.
    """
    server = find_server(home)
    if server and not _end(home, server, signal_number) and signal_number != signal.SIGTERM:
        _end(home, start_server(home), signal_number)  # Retry: it saved no sandboxes.
    if service.is_service(home):
        service.stop_service(home)  # The service may be starting a server, or about to.
    return server is not None


def _end(home: Path, server: RunningServer, signal_number: int) -> bool:
    """Signal the server and wait. If it hangs, kill it and return False: the next one recovers."""
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(server.pid)) as held:
        # Check again now that the pidfd is open, in case the pid was reused.
        if find_server(home) != server:
            return True
        for number in (signal_number, signal.SIGCONT):  # A suspended process handles nothing.
            signal.pidfd_send_signal(held.fileno(), number)
        try:
            # A server that got the signal refuses connections, and may then take its time.
            _await_exit(held.fileno(), server, Watchdog(Origin.parse(server.url), home))
        except UnresponsiveError:
            notify("The server does not answer, so it is killed. Its sandboxes are not.")
            signal.pidfd_send_signal(held.fileno(), signal.SIGKILL)
            _await_exit(held.fileno(), server, None)
            return False
    return True


def _await_exit(pidfd: int, server: RunningServer, watchdog: Watchdog | None) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    while not select.select([pidfd], [], [], TICK_SECONDS)[0]:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"The server has not stopped in {_STOP_TIMEOUT_S} s. `kill -9 {server.pid}` "
                "is safe: the next one mends what was cut off."
            )
        if watchdog:
            watchdog.tick()


def _server_environment() -> dict[str, str]:
    """Pick the variables that the server inherits.

    Any command may start the server, and that command's other variables may hold keys.
    """
    return setting_variables(os.environ) | {
        name: value
        for name, value in os.environ.items()
        if name in (*NETWORK_SETTINGS, *_SYSTEM_SETTINGS) or name.startswith(("PYTHON", "LC_"))
    }


def _launch(home: Path) -> tuple[subprocess.Popen[bytes], Path]:
    stderr_log = log_path(home).with_name("stderr.log")
    if not (stderr_log.parent.exists() and marker_path(home).exists()):
        from pinfold.admin.home import prepare_home

        prepare_home(home)
    with stderr_log.open("ab") as file:
        if file.tell() > 1 << 20:
            file.truncate(0)
        python, *rest = pinfold_argv("serve", "--log-to-file")
        process = subprocess.Popen(
            [python, *["-B"] * sys.dont_write_bytecode, *rest],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=file,
            cwd="/",
            env={**_server_environment(), "PINFOLD_HOME": str(home)},
            start_new_session=True,
        )
    return process, stderr_log
