"""Writes the shell scripts that run a dev container's create and start commands."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pinfold.sdk.devcontainers.properties import SHELL_FLAGS

Command: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]

# It goes through a file, since a daemon that the shell starts would hold a pipe open.
_PROBE = """
probe() {{
    while IFS=: read -r name _ _ _ _ _ shell; do [ "$name" != "$USER" ] || break; done </etc/passwd
    found=$(mktemp) || return
    "${{shell:-/bin/sh}}" {flags} '/bin/sh -c "export -p" >&9' 9>"$found" </dev/null >/dev/null
    command . "$found"
    rm -f "$found"
}}
probe 2>/dev/null
"""


class Script(NamedTuple):
    """A script is for `sh`. It travels in a variable, since it may hold the user's own."""

    name: str
    text: str

    @property
    def argv(self) -> list[str]:
        return ["/bin/sh", "-c", 'eval "unset PINFOLD_SCRIPT; $PINFOLD_SCRIPT"', self.name]

    @property
    def env(self) -> dict[str, str]:
        return {"PINFOLD_SCRIPT": self.text}


def script(name: str, commands: Iterable[Command], probe: str) -> Script | None:
    """Write a script that runs `commands` in turn until one fails, or None if there are none."""
    if not (lines := [line for each in commands for line in _lines(each)]):
        return None
    start = _PROBE.format(flags=SHELL_FLAGS[probe]) if SHELL_FLAGS[probe] else ""
    return Script(name, "\n".join([start, *lines]))


def _lines(command: Command) -> list[str]:
    if not isinstance(command, Mapping):
        return [f"{_line(command)} || exit"] if command else []
    # Those of an object run side by side, and all are waited for.
    starts = [f'{_line(each)} & jobs="$jobs $!"' for each in command.values() if each]
    wait = 'for job in $jobs; do wait "$job" || code=$?; done; [ $code = 0 ] || exit $code'
    return ["jobs= code=0", *starts, wait] if starts else []


def _line(command: str | Sequence[str]) -> str:
    argv = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    return f"(exec {shlex.join(argv)})"
