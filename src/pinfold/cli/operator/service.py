"""A home's systemd service: installing it, starting and stopping it, and removing it."""

import os
import subprocess
import time
from pathlib import Path

from pinfold.cli.operator.privilege import NETWORK_SETTINGS, pinfold_argv
from pinfold.cli.operator.unit_file import HEADING, unit_text, variables_text
from pinfold.model.errors import ConflictError, UnavailableError
from pinfold.model.home import DEFAULT_HOME, home_label, setting_variables

UNITS = Path("/etc/systemd/system")
_KEPT_VARIABLES = (*NETWORK_SETTINGS, "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


def unit_name(home: Path) -> str:
    return f"{'pinfold' if home == DEFAULT_HOME else home_label(home)}.service"


def installed_unit(home: Path) -> Path | None:
    """The file that `setup --service` wrote for this home. One written by hand does not count."""
    path = UNITS / unit_name(home)
    try:
        return path if path.read_bytes().startswith(HEADING.encode()) else None
    except OSError:
        return None


def is_service(home: Path) -> bool:
    """Whether starting and stopping this home's server is systemd's job."""
    return _systemd_runs() and installed_unit(home) is not None


def require_systemd() -> None:
    from pinfold.host.cgroups.placement import is_v2

    if not _systemd_runs():
        raise UnavailableError(
            "--service needs systemd, which is not running on this machine. Leave the option out "
            "for a background server, or have your own supervisor run `pinfold serve`."
        )
    if not is_v2():
        raise UnavailableError(
            "--service needs cgroup v2, or a restart would break the sandboxes. Leave the option "
            "out, or boot with systemd.unified_cgroup_hierarchy=1."
        )


def write_service(home: Path, *, enable: bool) -> bool:
    """As root. Whether anything changed, which a server that is running has then not seen."""
    from pinfold.host.linux.files import write_durably

    unit, variables = UNITS / unit_name(home), _variables_path(home)
    if os.path.lexists(unit) and not installed_unit(home):
        raise ConflictError(
            f"{unit} was not written by Pinfold. Remove it, or do without --service."
        )
    python, *rest = pinfold_argv("serve", "--log-to-file")
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    wanted = [
        # Apart, since anyone may read a unit, and a proxy's address may hold a password.
        (variables, variables_text(kept), 0o600),
        (unit, unit_text(unit.stem, home, [python, "-B", *rest], variables), 0o644),
    ]
    changed = False
    for path, text, mode in wanted:
        if not path.exists() or path.read_bytes() != os.fsencode(text):
            write_durably(path, os.fsencode(text), mode=mode)
            changed = True
    if enable:
        _systemctl("enable", "--no-reload", unit.name)
    _systemctl("daemon-reload")
    return changed


def remove_service(home: Path) -> None:
    """As root. Stops the server if the unit runs it, but no sandbox. Safe to repeat."""
    if not (unit := installed_unit(home)):
        return
    if _systemd_runs():
        stop_service(home)
    for link in UNITS.glob(f"*.wants/{unit.name}"):
        link.unlink()
    _variables_path(home).unlink(missing_ok=True)
    unit.unlink()
    if _systemd_runs():
        _systemctl("daemon-reload")


def start_service(home: Path) -> None:
    """As root. Returns once the server takes requests."""
    name, since = unit_name(home), time.time()
    _run("systemctl", "reset-failed", name)  # Or earlier starts would count against this one.
    if (started := _run("systemctl", "start", name)).returncode:
        stop_service(home)  # It would go on trying.
        _run("journalctl", "--sync")
        query = f"--identifier={Path(name).stem}", f"--since=@{since:.6f}", "--lines=1"
        said = _run("journalctl", "--quiet", "--output=cat", *query).stdout.strip()
        cause = said.removeprefix("pinfold: ") or " ".join(started.stderr.split())
        raise UnavailableError(f"The server did not start. {cause}")


def stop_service(home: Path) -> None:
    _systemctl("stop", unit_name(home))
    _run("systemctl", "reset-failed", unit_name(home))


def service_pid(home: Path) -> int | None:
    """Of the server that the unit is running, or starting."""
    return int(_systemctl("show", "--value", "--property=MainPID", unit_name(home))) or None


def describe(home: Path) -> str:
    said = _systemctl("show", "--property=ActiveState,UnitFileState", unit_name(home))
    state = dict(line.split("=", 1) for line in said.splitlines())
    boot = "starts" if state["UnitFileState"] == "enabled" else "does not start"
    return f"Its service, {unit_name(home)}, is {state['ActiveState']}, and {boot} at boot."


def unreached(home: Path) -> list[str]:
    """A note, if this process has settings in its environment that systemd will not pass on."""
    if not (is_service(home) and (names := ", ".join(setting_variables(os.environ)))):
        return []
    return [f"The service does not get variables from here ({names}). Set those in config.toml."]


def _variables_path(home: Path) -> Path:
    return home / "service.env"


def _systemd_runs() -> bool:
    return Path("/run/systemd/system").is_dir()


def _systemctl(*arguments: str) -> str:
    if (result := _run("systemctl", *arguments)).returncode:
        said = " ".join(result.stderr.split())
        raise UnavailableError(f"`systemctl {' '.join(arguments)}` failed: {said}")
    return result.stdout


def _run(*argv: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
