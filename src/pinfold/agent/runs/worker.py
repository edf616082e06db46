"""The worker is a background process that drives a run. Its argument is the run's directory."""

import asyncio
import os
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

from pinfold.agent.runs.store import RunDirectory
from pinfold.model.errors import PinfoldError
from pinfold.model.units import MIB
from pinfold.workspace import WorkspaceOptions

LOG = "worker.log"
_MAX_LOG_BYTES = MIB
"""A larger log is emptied at a worker's start. That suffices, as only fatal faults go there."""
_READY = b"ready\n"


def spawn(folder: RunDirectory) -> None:
    """Start a worker, and return once the run has a driver. It inherits keys from `os.environ`."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    path = folder.directory / LOG
    is_full = path.exists() and path.stat().st_size > _MAX_LOG_BYTES
    with (
        path.open("wb" if is_full else "ab") as log,
        subprocess.Popen(
            # With -P, a project in the current directory cannot stand in for a module.
            [sys.executable, "-P", "-m", "pinfold.agent.runs.worker", str(folder.directory)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            creationflags=flags,
        ) as process,
    ):
        assert process.stdout
        is_ready = process.stdout.readline().strip() == _READY.strip()
        if sys.platform == "win32":
            process.returncode = 0  # Windows cannot fork, so keep Popen from waiting for it.
    if not is_ready:
        raise PinfoldError(f"The run's worker did not start. See {path}.")


async def _serve(folder: RunDirectory) -> None:
    from pinfold.agent.runs.driver import Driver

    async with aclosing(Driver(folder, WorkspaceOptions())) as driver:
        await driver.serve()


def _main() -> None:
    if sys.platform != "win32" and os.fork():
        os._exit(0)
    folder = RunDirectory(Path(sys.argv[1]))
    is_driver = folder.claim()
    if is_driver:
        (folder.directory / "pid").write_text(f"{os.getpid()}\n")
    try:
        os.write(1, _READY)
    finally:
        os.dup2(2, 1)
        if is_driver:
            asyncio.run(_serve(folder))


if __name__ == "__main__":
    _main()
