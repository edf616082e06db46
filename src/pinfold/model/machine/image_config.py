"""Describes an image's configuration as its maker stated it, and converts it to and from OCI."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.units import KIB, format_size

MAX_CONFIG_BYTES = 512 * KIB


@dataclass(frozen=True, slots=True)
class Healthcheck:
    """A health check is a command that says whether an image's program works. Zero is unstated."""

    test: tuple[str, ...] = ()
    """`NONE`, or `CMD` and the arguments, or `CMD-SHELL` and a line for the shell."""
    interval_ns: int = 0
    timeout_ns: int = 0
    start_period_ns: int = 0
    start_interval_ns: int = 0
    retries: int = 0


@dataclass(frozen=True, slots=True)
class ImageConfig:
    """A configuration is what a Dockerfile says besides the files. Whatever is unstated is empty.

    Commands go by the `user`, `env` and `cwd` of the `Image`, which fill in the defaults.
    """

    user: str = ""
    env: tuple[str, ...] = ()
    """Assignments, as `NAME=VALUE`, in their order."""
    cwd: str = ""
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    exposed_ports: tuple[str, ...] = ()
    """Ports such as `80/tcp`, sorted."""
    volumes: tuple[str, ...] = ()
    """Paths, sorted."""
    stop_signal: str = ""
    """A signal's name or number, such as `SIGINT`, `INT` or `2`."""
    shell: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    onbuild: tuple[str, ...] = ()
    author: str = ""

    @property
    def command(self) -> tuple[str, ...]:
        """Return what Docker would run, which is empty if the image names no program."""
        return self.entrypoint + self.cmd

    @classmethod
    def plain(cls, user: str, env: Mapping[str, str], cwd: str) -> "ImageConfig":
        """Return the configuration of an image that states these three settings and no other."""
        return cls(user, tuple(f"{name}={value}" for name, value in env.items()), cwd)

    @classmethod
    def from_oci(cls, section: Mapping[str, Any], *, author: str | None = None) -> "ImageConfig":
        """Check and read the `config` object of OCI and Docker. The author is stated beside it."""
        config = cls(
            user=_text(section.get("User"), "USER"),
            env=_texts(section.get("Env"), "ENV"),
            cwd=_text(section.get("WorkingDir"), "WORKDIR"),
            entrypoint=_arguments(section.get("Entrypoint"), "ENTRYPOINT"),
            cmd=_arguments(section.get("Cmd"), "CMD"),
            labels={
                _text(name, "LABEL"): _text(value, "LABEL")
                for name, value in _object(section.get("Labels"), "LABEL").items()
            },
            exposed_ports=_keys(section.get("ExposedPorts"), "EXPOSE"),
            volumes=_keys(section.get("Volumes"), "VOLUME"),
            stop_signal=_text(section.get("StopSignal"), "STOPSIGNAL"),
            shell=_arguments(section.get("Shell"), "SHELL"),
            healthcheck=_healthcheck(_object(section.get("Healthcheck"), "HEALTHCHECK")),
            onbuild=_texts(section.get("OnBuild"), "ONBUILD"),
            author=_text(author, "MAINTAINER"),
        )
        if len(json.dumps([config.to_oci(), config.author])) > MAX_CONFIG_BYTES:
            raise TooLargeError(
                f"The image's configuration is over {format_size(MAX_CONFIG_BYTES)}. "
                "Shorten its ENV or its labels."
            )
        return config

    def to_oci(self) -> dict[str, Any]:
        """Return the `config` object of OCI and Docker, without the members that are empty."""
        check = self.healthcheck or Healthcheck()
        times = {key: getattr(check, name) for key, name in _HEALTHCHECK_NUMBERS.items()}
        return _without_empty(
            User=self.user,
            ExposedPorts={port: {} for port in self.exposed_ports},
            Env=list(self.env),
            Entrypoint=list(self.entrypoint),
            Cmd=list(self.cmd),
            Volumes={path: {} for path in self.volumes},
            WorkingDir=self.cwd,
            Labels=dict(self.labels),
            StopSignal=self.stop_signal,
            Shell=list(self.shell),
            Healthcheck=_without_empty(Test=list(check.test), **times),
            OnBuild=list(self.onbuild),
        )


_HEALTHCHECK_NUMBERS = {
    "Interval": "interval_ns",
    "Timeout": "timeout_ns",
    "StartPeriod": "start_period_ns",
    "StartInterval": "start_interval_ns",
    "Retries": "retries",
}


def malformed(part: str) -> InvalidRequestError:
    return InvalidRequestError(f"The image's {part} is malformed. Build or export it again.")


def _without_empty(**members: object) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value}


def _text(value: object, part: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise malformed(part)
    return value


def _texts(value: object, part: str) -> tuple[str, ...]:
    if value is not None and not isinstance(value, list | tuple):
        raise malformed(part)
    return tuple(_text(each, part) for each in value or ())


def _arguments(value: object, part: str) -> tuple[str, ...]:
    """Read a command. Docker also takes one string, for a program without arguments."""
    return _texts([value] if value and isinstance(value, str) else value or None, part)


def _object(value: object, part: str) -> Mapping[str, object]:
    if value is not None and not isinstance(value, Mapping):
        raise malformed(part)
    return value or {}


def _keys(value: object, part: str) -> tuple[str, ...]:
    return tuple(sorted(_text(key, part) for key in _object(value, part)))


def _healthcheck(stated: Mapping[str, object]) -> Healthcheck | None:
    numbers = {}
    for key, name in _HEALTHCHECK_NUMBERS.items():
        if not isinstance(number := stated.get(key) or 0, int) or abs(number) >= 1 << 63:
            raise malformed("HEALTHCHECK")
        numbers[name] = int(number)
    check = Healthcheck(_texts(stated.get("Test"), "HEALTHCHECK"), **numbers)
    return None if check == Healthcheck() else check
