"""Stores runs on disk. Processes coordinate through a run's inbox and its lock files.

runs/ID/run.json      the format's version and the settings; it never changes
runs/ID/journal       all that happened, written by the process that holds `driver`
runs/ID/attachments/  the pictures and PDFs that the model is still shown
runs/ID/inbox/        messages, answers and cancels from any process, a file each
runs/ID/driver        a lock that dies with its holder
runs/ID/knock         held by a process that wants an idle worker to leave
runs/ID/door          a brief lock, under which `driver` is taken, probed and given up
"""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from platformdirs import user_state_path

from pinfold.agent.attachments import AttachmentStore
from pinfold.agent.journal import Event, Journal
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.model.io.durable import locked, sync_directory, write_durably

VERSION = 2
_ID = re.compile("[0-9a-f]{8}")


def home() -> Path:
    chosen = os.environ.get("PINFOLD_AGENT_HOME")
    default = user_state_path("pinfold", appauthor=False) / "agent"
    return Path(chosen).expanduser().absolute() if chosen else default


def private(name: str) -> Path:
    """Make a directory in the agent's home that only this user can enter, and return it."""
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


@contextmanager
def drafting(run_id: str, header: Event) -> Iterator["RunDirectory"]:
    """Yield a new run's directory, which nobody else sees until the block has succeeded."""
    runs = private("runs")
    draft = runs / f".{run_id}"
    draft.mkdir(0o700)
    try:
        (draft / "inbox").mkdir()
        _publish(draft / "journal", {"type": "created", "time": time.time(), "run": run_id})
        _publish(draft / "run.json", {**header, "version": VERSION, "created": time.time()})
        yield RunDirectory(draft)
    except BaseException:
        shutil.rmtree(draft)
        raise
    draft.rename(runs / run_id)
    sync_directory(runs)


def create(run_id: str, header: Event) -> Path:
    with drafting(run_id, header):
        return home() / "runs" / run_id


class RunDirectory:
    """This is one run's directory, with its header, journal, inbox and locks."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.header: Event = json.loads((directory / "run.json").read_bytes())
        if self.header["version"] > VERSION:
            raise InvalidRequestError(
                f"A newer Pinfold wrote run {directory.name}. Upgrade Pinfold to use it."
            )
        self._inbox = directory / "inbox"
        self._driver: ExitStack | None = None

    def journal(self) -> Journal:
        return Journal(self.directory / "journal")

    def attachments(self) -> AttachmentStore:
        return AttachmentStore(self.directory / "attachments")

    def is_rewinding(self) -> bool:
        """Tell whether a rewind has taken the conversation back, and not yet the files."""
        last = self.journal().last("_rewinding", "rewind")
        return last is not None and last["type"] == "_rewinding"

    def post(self, kind: str, **fields: object) -> None:
        name = f"{time.time_ns():020}-{secrets.token_hex(4)}"
        _publish(self._inbox / name, {"type": kind, **fields})

    def unread(self) -> Iterator[tuple[str, Event]]:
        """Yield the inbox's items with their names, the oldest first."""
        for name in sorted(os.listdir(self._inbox)):
            if not name.startswith("."):
                try:
                    yield name, json.loads((self._inbox / name).read_bytes())
                except FileNotFoundError:
                    continue

    def has_unread(self) -> bool:
        return any(self.unread())

    def discard(self, name: str) -> None:
        (self._inbox / name).unlink(missing_ok=True)

    def claim(self) -> bool:
        """Take the driver's lock and return True, or return False if it is held."""
        with self._lock("door"):
            try:
                self._driver = self._lock("driver", wait=False)
            except BlockingIOError:
                return False
            return True

    def release(self, *, unless_unread: bool = False) -> bool:
        """Release the driver's lock. With `unless_unread`, keep it if the inbox has items.

        Return whether it is released. A driver thus never exits with a posted item unseen.
        """
        if not self._driver:
            return True
        with self._lock("door"):
            if unless_unread and self.has_unread():
                return False
            self._driver.close()
            self._driver = None
            return True

    def is_driven(self) -> bool:
        with self._lock("door"):
            return self._is_held("driver")

    def dismissing(self) -> ExitStack:
        """Hold the lock that asks an idle worker to leave."""
        return self._lock("knock")

    def is_dismissed(self) -> bool:
        return self._is_held("knock")

    def remove(self) -> None:
        """Delete the run's directory. The caller must be its driver."""
        self.release()
        shutil.rmtree(self.directory.rename(self.directory.with_name(f".{self.directory.name}")))

    def _is_held(self, name: str) -> bool:
        try:
            self._lock(name, wait=False).close()
        except BlockingIOError:
            return True
        return False

    def _lock(self, name: str, *, wait: bool = True) -> ExitStack:
        """Take a lock now, and hold it until the result is closed."""
        held = ExitStack()
        try:
            held.enter_context(locked(self.directory / name, wait=wait))
        except FileNotFoundError:
            raise NotFoundError(f"Run {self.directory.name} has been deleted.") from None
        return held


def _publish(path: Path, document: Event) -> None:
    write_durably(path, json.dumps(document).encode() + b"\n")
