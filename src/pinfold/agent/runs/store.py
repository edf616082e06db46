"""Where runs are kept, and how processes share one.

runs/ID/run.json    the format's version and the settings; it never changes
runs/ID/journal     all that happened, written by the process that holds `driver`
runs/ID/inbox/      messages, answers and cancels from any process, a file each
runs/ID/driver      a lock that dies with its holder
runs/ID/knock       held by a process that wants an idle worker to leave
runs/ID/door        a brief lock, under which `driver` is taken, probed and given up
"""

import json
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_state_path

from pinfold.agent.runs.journal import Event, Journal
from pinfold.model.errors import InvalidRequestError, NotFoundError

VERSION = 1
_ID = re.compile("[0-9a-f]{8}")


def home() -> Path:
    chosen = os.environ.get("PINFOLD_AGENT_HOME")
    default = user_state_path("pinfold", appauthor=False) / "agent"
    return Path(chosen).expanduser().absolute() if chosen else default


def private(name: str) -> Path:
    """A directory in the home that only this user can enter, whoever made the home."""
    for directory in (home(), home() / name):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def new_id() -> str:
    return secrets.token_hex(4)


def run_ids() -> list[str]:
    return [path.name for path in (home() / "runs").glob("*") if _ID.fullmatch(path.name)]


def find(prefix: str) -> Path:
    matches = [each for each in run_ids() if prefix and each.startswith(prefix)]
    if not matches:
        raise NotFoundError(f"There is no run {prefix!r}. `pinfold agent ls` lists them.")
    if len(matches) > 1:
        raise InvalidRequestError(f"Several runs start with {prefix!r}. Give more of the id.")
    return home() / "runs" / matches[0]


def create(run_id: str, header: Event) -> Path:
    runs = private("runs")
    draft = runs / f".{run_id}"
    draft.mkdir(0o700)
    (draft / "inbox").mkdir()
    _publish(draft / "journal", {"type": "created", "time": time.time(), "run": run_id})
    _publish(draft / "run.json", {"version": VERSION, "created": time.time(), **header})
    directory = draft.rename(runs / run_id)
    _sync_directory(runs)
    return directory


class Folder:
    """One run's files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.header: Event = json.loads((directory / "run.json").read_bytes())
        if self.header["version"] > VERSION:
            raise InvalidRequestError(
                f"A newer Pinfold wrote run {directory.name}. Upgrade Pinfold to use it."
            )
        self._inbox = directory / "inbox"
        self._driver = self._lock("driver")

    def journal(self) -> Journal:
        return Journal(self.directory / "journal")

    def post(self, kind: str, **fields: object) -> None:
        name = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        _publish(self._inbox / name, {"type": kind, **fields})

    def mail(self) -> Iterator[tuple[str, Event]]:
        """The inbox by name, oldest first."""
        for name in sorted(os.listdir(self._inbox)):
            if not name.startswith("."):
                try:
                    yield name, json.loads((self._inbox / name).read_bytes())
                except FileNotFoundError:
                    continue

    def has_mail(self) -> bool:
        return any(self.mail())

    def discard(self, name: str) -> None:
        (self._inbox / name).unlink(missing_ok=True)

    def claim(self) -> bool:
        """Become the driver, unless there is one."""
        with self._lock("door"):
            return _try(self._driver)

    def release(self, *, unless_mail: bool = False) -> bool:
        """Whoever posts and then finds a driver can count on that driver to see the post."""
        if not self._driver.is_locked:
            return True
        with self._lock("door"):
            if unless_mail and self.has_mail():
                return False
            self._driver.release()
            return True

    def is_driven(self) -> bool:
        with self._lock("door"):
            return self._is_held("driver")

    def dismissing(self) -> FileLock:
        return self._lock("knock")

    def is_dismissed(self) -> bool:
        return self._is_held("knock")

    def remove(self) -> None:
        """For the driver."""
        self.release()
        shutil.rmtree(self.directory.rename(self.directory.with_name(f".{self.directory.name}")))

    def _is_held(self, name: str) -> bool:
        probe = self._lock(name)
        is_free = _try(probe)
        probe.release()
        return not is_free

    def _lock(self, name: str) -> FileLock:
        if not self.directory.is_dir():  # The lock would make it anew.
            raise NotFoundError(f"Run {self.directory.name} has been deleted.")
        return FileLock(self.directory / name, thread_local=False)


def _try(lock: FileLock) -> bool:
    if lock.is_locked:
        return False
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _publish(path: Path, document: Event) -> None:
    draft = path.with_name(f".{path.name}")
    with draft.open("xb") as file:
        file.write(json.dumps(document).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
