"""Carries out the instructions that change an image's settings, and none of its files."""

import re
import signal
from collections.abc import Callable
from typing import Any

from pinfold.control.builds.dockerfile.scope import Scope
from pinfold.control.builds.dockerfile.syntax import Instruction

# Docker accepts, and drops, an address and a port of the host in front.
_PORTS = re.compile(r"(?:.*:)?([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp)?)?")
_SIGNALS = {name.removeprefix("SIG") for name in signal.Signals.__members__}
_NUMBERED_SIGNAL = re.compile(r"[1-9][0-9]?|(SIG)?(RTMIN\+|RTMAX-)[0-9]{1,2}")
_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}
_NANOSECONDS |= {"m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION_PART = rf"([0-9]+\.?[0-9]*|\.[0-9]+)({'|'.join(_NANOSECONDS)})"
_HEALTH_PERIODS = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start-period": "StartPeriod",
    "start-interval": "StartInterval",
}


def _env(scope: Scope, instruction: Instruction) -> None:
    pairs = _pairs(scope, instruction)
    if bad := [name for name in pairs if "=" in name]:
        raise ValueError(f"{bad[0]!r} cannot name a variable, as it has a `=`")
    scope.env.update(pairs)
    scope.variables.values.update(pairs)


def _label(scope: Scope, instruction: Instruction) -> None:
    _extend(scope, "Labels", _pairs(scope, instruction))


def _pairs(scope: Scope, instruction: Instruction) -> dict[str, str]:
    """Expand every pair before any is set, so `ENV a=1 b=$a` gives `b` the earlier `a`."""
    expand, args = scope.variables.expand, instruction.args
    pairs = {expand(name): expand(value) for name, value in zip(args[::3], args[1::3], strict=True)}
    if "" in pairs:
        raise ValueError(f"a name is empty. Write `{instruction.keyword} NAME=VALUE`")
    return pairs


def _extend(scope: Scope, key: str, entries: dict[str, Any]) -> None:
    scope.config[key] = {**(scope.config.get(key) or {}), **entries}


def _cmd(scope: Scope, instruction: Instruction) -> None:
    scope.config["Cmd"] = _command(scope, instruction)
    scope.has_own_cmd = True


def _entrypoint(scope: Scope, instruction: Instruction) -> None:
    scope.config["Entrypoint"] = _command(scope, instruction)
    if not scope.has_own_cmd:
        scope.config["Cmd"] = None  # The base's was meant for the base's entrypoint.


def _command(scope: Scope, instruction: Instruction) -> list[str]:
    return list(instruction.args) if instruction.is_json else scope.in_shell(*instruction.args)


def _shell(scope: Scope, instruction: Instruction) -> None:
    scope.config["Shell"] = list(instruction.args)


def _user(scope: Scope, instruction: Instruction) -> None:
    scope.config["User"] = scope.variables.expand(instruction.args[0])


def _maintainer(scope: Scope, instruction: Instruction) -> None:
    scope.author = instruction.args[0]


def _onbuild(scope: Scope, instruction: Instruction) -> None:
    scope.config["OnBuild"] = [*(scope.config.get("OnBuild") or []), *instruction.args]


def _volume(scope: Scope, instruction: Instruction) -> None:
    paths = [scope.variables.expand(path.strip()) for path in instruction.args]
    if "" in paths:
        raise ValueError("the path of a volume is empty")
    _extend(scope, "Volumes", {path: {} for path in paths})


def _expose(scope: Scope, instruction: Instruction) -> None:
    ports: dict[str, Any] = {}
    for word in (
        word for arg in instruction.args for word in scope.variables.expand_and_split(arg)
    ):
        found = _PORTS.fullmatch(word.lower())
        if not found or not int(found[1]) <= (last := int(found[2] or found[1])) <= 65535:
            raise ValueError(f"{word!r} is not a port. Write it like 80, 53/udp or 8000-8010")
        ports |= {f"{port}/{found[3] or 'tcp'}": {} for port in range(int(found[1]), last + 1)}
    _extend(scope, "ExposedPorts", ports)


def _stop_signal(scope: Scope, instruction: Instruction) -> None:
    name = scope.variables.expand(instruction.args[0])
    spelled = name.upper()
    if spelled.removeprefix("SIG") not in _SIGNALS and not _NUMBERED_SIGNAL.fullmatch(spelled):
        raise ValueError(f"{name!r} is not a signal. Write it like SIGTERM or 15")
    scope.config["StopSignal"] = name


def _healthcheck(scope: Scope, instruction: Instruction) -> None:
    kind, *command = instruction.args
    if kind.upper() == "NONE" and not command:
        scope.config["Healthcheck"] = {"Test": ["NONE"]}
        return
    if kind.upper() != "CMD" or not command:
        raise ValueError("write `HEALTHCHECK CMD COMMAND` or `HEALTHCHECK NONE`")
    if not re.fullmatch("[0-9]{0,9}", retries := instruction.flag("retries")):
        raise ValueError(f"--retries takes a whole number, not {retries!r}")
    check = {
        "Test": ["CMD" if instruction.is_json else "CMD-SHELL", *command],
        **{key: _nanoseconds(instruction.flag(flag)) for flag, key in _HEALTH_PERIODS.items()},
        "Retries": int(retries or 0),
    }
    scope.config["Healthcheck"] = {key: value for key, value in check.items() if value}


def _nanoseconds(duration: str) -> int:
    """Parse a duration as Go spells it. Zero stands for the default."""
    if duration in ("", "0"):
        return 0
    if len(duration) < 100 and re.fullmatch(f"(?>{_DURATION_PART})+", duration):
        parts = re.findall(_DURATION_PART, duration)
        total = round(sum(float(number) * _NANOSECONDS[unit] for number, unit in parts))
        if total == 0 or 10**6 <= total < 2**63:
            return total
    raise ValueError(f"{duration!r} is not a duration of 1ms or more. Write it like 30s or 1m30s")


SETTERS: dict[str, Callable[[Scope, Instruction], None]] = {
    "CMD": _cmd,
    "ENTRYPOINT": _entrypoint,
    "ENV": _env,
    "EXPOSE": _expose,
    "HEALTHCHECK": _healthcheck,
    "LABEL": _label,
    "MAINTAINER": _maintainer,
    "ONBUILD": _onbuild,
    "SHELL": _shell,
    "STOPSIGNAL": _stop_signal,
    "USER": _user,
    "VOLUME": _volume,
}
