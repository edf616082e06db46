"""Installs, starts, stops and removes a home's systemd service. Changing one needs root."""

import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pinfold.cli.operator.privilege import NETWORK_SETTINGS, pinfold_argv
from pinfold.model.errors import ConflictError, InvalidRequestError, UnavailableError
from pinfold.model.home import DEFAULT_HOME, home_label, setting_variables

UNITS = Path("/etc/systemd/system")
_KEPT_VARIABLES = (*NETWORK_SETTINGS, "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
HEADING = "# Written by `pinfold setup`, which may write it again. Change it with `systemctl edit`."
TIMEOUT_S = 300
"""The time limit on a start or a stop, which may have much to recover or to save."""

_TEMPLATE = """\
{heading}
[Unit]
Description=Pinfold sandbox server
Wants=network-online.target
After=network-online.target
RequiresMountsFor={mounts}
# It never gives up, since a backup can hold the home for a long time.
StartLimitIntervalSec=0

[Service]
Type=notify
User=root
Environment={home}
EnvironmentFile=-{variables}
ExecStart=:{command}
# Only when the machine is going down does a stop end the sandboxes too, saving their files.
ExecStop=-/bin/sh -c '[ "$$(systemctl is-system-running)" != stopping ] || kill -USR1 $$MAINPID'
SyslogIdentifier={name}
Restart=on-failure
RestartSec=3
TimeoutSec={timeout}
Delegate=yes
# Sandboxes and their gateway outlive the server.
KillMode=process
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""


def unit_name(home: Path) -> str:
    return f"{'pinfold' if home == DEFAULT_HOME else home_label(home)}.service"


def installed_unit(home: Path) -> Path | None:
    """Return the file that `setup --service` wrote for this home, but none written by hand."""
    path = UNITS / unit_name(home)
    try:
        return path if path.read_bytes().startswith(HEADING.encode()) else None
    except OSError:
        return None


def is_service(home: Path) -> bool:
    """Tell whether starting and stopping this home's server is systemd's job."""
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
    """Write the unit and its variables file, and reload systemd. Return whether either changed."""
    from pinfold.model.io.durable import write_durably

    unit, variables = UNITS / unit_name(home), _variables_path(home)
    if os.path.lexists(unit) and not installed_unit(home):
        raise ConflictError(
            f"{unit} was not written by Pinfold. Remove it, or do without --service."
        )
    python, *rest = pinfold_argv("serve", "--log-to-file")
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    wanted = [
        # Variables get a private file: anyone may read a unit, and a proxy may have a password.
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
    """Remove the unit and stop its server, but no sandbox. It is safe to repeat."""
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
    """Start the service, and return once the server takes requests."""
    name, since = unit_name(home), time.time()
    _run("systemctl", "reset-failed", name)  # Earlier failures must not count against this.
    if (started := _run("systemctl", "start", name)).returncode:
        stop_service(home)  # Otherwise systemd would keep restarting it.
        _run("journalctl", "--sync")
        query = f"--identifier={Path(name).stem}", f"--since=@{since:.6f}", "--lines=1"
        said = _run("journalctl", "--quiet", "--output=cat", *query).stdout.strip()
        cause = said.removeprefix("pinfold: ") or " ".join(started.stderr.split())
        raise UnavailableError(f"The server did not start. {cause}")


def stop_service(home: Path) -> None:
    _systemctl("stop", unit_name(home))
    _run("systemctl", "reset-failed", unit_name(home))


def service_pid(home: Path) -> int | None:
    """Return the pid of the server that the unit is running or starting."""
    return int(_systemctl("show", "--value", "--property=MainPID", unit_name(home))) or None


def describe(home: Path) -> str:
    said = _systemctl("show", "--property=ActiveState,UnitFileState", unit_name(home))
    state = dict(line.split("=", 1) for line in said.splitlines())
    boot = "starts" if state["UnitFileState"] == "enabled" else "does not start"
    return f"Its service, {unit_name(home)}, is {state['ActiveState']}, and {boot} at boot."


def ignored_variables(home: Path) -> list[str]:
    """Warn of settings in this process's environment that systemd will not pass on."""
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


def unit_text(name: str, home: Path, command: Sequence[str], variables: Path) -> str:
    """Return the text of a home's unit, in which each directive has its own quoting rules."""
    for path in (str(home), command[0]):
        if not path.isprintable():
            raise InvalidRequestError(
                f"A unit cannot name {path!r}. Use a path with only printable characters."
            )
    if re.search(r"""["'\\]""", command[0]):
        raise InvalidRequestError(
            f"systemd will not run {command[0]}. Install Pinfold at a path with no quote or "
            "backslash."
        )
    return _TEMPLATE.format(
        heading=HEADING,
        name=name,
        mounts=f"{_word(str(home))} {_word(command[0])}",
        home=_word(f"PINFOLD_HOME={home}"),
        # EnvironmentFile takes no quotes, and is a glob.
        variables=re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", str(variables)).replace("%", "%%"),
        command=" ".join(map(_word, command)),
        timeout=TIMEOUT_S,
    )


def variables_text(variables: Mapping[str, str]) -> str:
    """Return the text of an EnvironmentFile, which reads double quotes as a shell does."""
    quoted = {name: re.sub(r'["\\`$]', r"\\\g<0>", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in sorted(quoted.items()))


def _word(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%") + '"'
