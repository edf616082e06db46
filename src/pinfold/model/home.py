"""Locates the parts of PINFOLD_HOME that clients read to find a local server."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

DEFAULT_HOME = Path("/var/lib/pinfold")


def current_home() -> Path:
    return Path(os.environ.get("PINFOLD_HOME") or DEFAULT_HOME).expanduser().resolve()


def setting_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that override config.toml: those named PINFOLD_SECTION__KEY."""
    return {
        name: value
        for name, value in sorted(environment.items())
        if name.startswith("PINFOLD_") and "__" in name and value.strip()
    }


def marker_path(home: Path) -> Path:
    """Return the file that marks a directory as a home.

    The server deletes unknown files in a home, so it must never take another directory for one.
    """
    return home / "pinfold-home"


def home_label(home: Path) -> str:
    """Return the name that tells this home's cgroups and units from those of other homes."""
    import hashlib

    return "pinfold-" + hashlib.sha256(bytes(home)).hexdigest()[:12]


def token_path(home: Path, uid: int) -> Path:
    """Return where `pinfold setup` leaves the token of a local user. Only that user can read it."""
    return home / "tokens" / str(uid)


class ProcessState(NamedTuple):
    """This holds what `/proc/PID/stat` says of a live process. Times are in clock ticks."""

    letter: bytes
    processor_time: int
    started_at: int

    @property
    def is_stopped(self) -> bool:
        return self.letter in (b"T", b"t")

    def has_worked_since(self, before: "ProcessState | None") -> bool:
        """Say whether it has made progress. Waiting for a CPU or a disk counts as work."""
        computed = before is not None and self.processor_time > before.processor_time
        return computed or self.letter in (b"R", b"D")


def process_state(pid: int) -> ProcessState | None:
    try:
        letter, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state = ProcessState(letter, int(fields[10]) + int(fields[11]), int(fields[18]))
    return None if letter in (b"Z", b"X") else state


def process_identity(pid: int) -> str | None:
    """Return a text that tells a live process from any other that had or will have its pid."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return f"{boot}:{state.started_at}" if (state := process_state(pid)) else None


class RunningServer(NamedTuple):
    """This holds what a server announces in `server.json` once it takes requests."""

    pid: int
    url: str
    identity: str
    public_url: str | None = None
    """The URL at which other machines reach the server, if known. `url` is for this machine."""


def announcement_path(home: Path) -> Path:
    return home / "server.json"


def find_server(home: Path) -> RunningServer | None:
    """Return the live server of `home`, if it has one.

    A dead server's announcement is ignored: anyone may hold its port by now, and would be sent
    the token.
    """
    try:
        fields = json.loads(announcement_path(home).read_bytes())
        server = RunningServer(
            fields["pid"], fields["url"], fields["identity"], fields.get("public_url")
        )
    except (OSError, ValueError, KeyError):
        return None
    return server if process_identity(server.pid) == server.identity else None
