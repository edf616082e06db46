"""Sorts the properties of a dev container into those that are used, needless and unsupported."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.values import Json

CREATE_COMMANDS = ("onCreateCommand", "updateContentCommand", "postCreateCommand")
START_COMMANDS = ("postStartCommand", "postAttachCommand")
SHELL_FLAGS = {
    "none": "",
    "loginShell": "-lc",
    "interactiveShell": "-ic",
    "loginInteractiveShell": "-lic",
}
"""How the user's shell is asked for its variables, by each value of `userEnvProbe`."""

_PORT = re.compile(r"(?:localhost:|127\.0\.0\.1:)?([0-9]{1,5})")
_PUBLISHED_PORT = re.compile(r"(?:(?:[0-9.]+:)?[0-9]*:)?([0-9]{1,5})(?:/tcp)?")
_NESTED = ("build", "hostRequirements")
_OLD_NAMES = {"dockerFile": "build.dockerfile", "context": "build.context"}


class _Rule(NamedTuple):
    """A rule says what a property's value must be, in words and as a test."""

    description: str
    fits: Callable[[Any], object]


def _is_command(value: object) -> bool:
    return all(isinstance(word, str) for word in (value if isinstance(value, list) else [value]))


def _are_variables(value: object) -> bool:
    return isinstance(value, dict) and all(
        re.fullmatch(r"[\w.-]+", name, re.ASCII) and not isinstance(each, dict | list)
        for name, each in value.items()
    )


_TEXT = _Rule("text", lambda value: isinstance(value, str))
_VARIABLES = _Rule("an object of variables' names and their text", _are_variables)
_SIZE = _Rule('a size such as "4gb"', lambda v: re.fullmatch(r"(?i)[0-9]+([tgmk]b)?", str(v)))
_COMMAND = _Rule(
    "text, a list of words, or an object of those",
    lambda value: all(map(_is_command, value.values() if isinstance(value, dict) else [value])),
)
_USED = {
    **dict.fromkeys(("image", "build.dockerfile", "build.context", "build.target"), _TEXT),
    **dict.fromkeys(("containerUser", "remoteUser", "workspaceFolder", "workspaceMount"), _TEXT),
    **dict.fromkeys(("build.args", "containerEnv", "remoteEnv"), _VARIABLES),
    **dict.fromkeys((*CREATE_COMMANDS, *START_COMMANDS), _COMMAND),
    **dict.fromkeys(("hostRequirements.memory", "hostRequirements.storage"), _SIZE),
    "hostRequirements.cpus": _Rule("a whole number", lambda v: type(v) is int and v > 0),
    "overrideCommand": _Rule("true or false", lambda value: isinstance(value, bool)),
    "userEnvProbe": _Rule(f"one of {', '.join(SHELL_FLAGS)}", lambda v: v in [*SHELL_FLAGS]),
    "forwardPorts": _Rule("a list of ports", lambda value: isinstance(value, list)),
    "appPort": _Rule("a port or a list of them", lambda value: not isinstance(value, dict)),
}
_NEEDLESS = """
    $schema id name customizations settings extensions devPort portsAttributes otherPortsAttributes
    secrets shutdownAction waitFor init updateRemoteUserUID overrideFeatureInstallOrder
    build.cacheFrom
"""
"""These are for an editor, or change nothing that a sandbox could tell."""
_COMPOSE = "Compose is not supported: name an image or a Dockerfile, and add the rest as services"
_PRIVILEGE = "a sandbox's privileges are fixed, though a microVM's root has them all"
_UNSUPPORTED = {
    "features": "Features are not supported: install the same in a Dockerfile",
    **dict.fromkeys(("dockerComposeFile", "service", "runServices"), _COMPOSE),
    **dict.fromkeys(("privileged", "capAdd", "securityOpt"), _PRIVILEGE),
    **dict.fromkeys(("runArgs", "build.options"), "there is no Docker to take its flags"),
    "initializeCommand": "it would run on your machine",
    "mounts": "a sandbox mounts only drives",
    "hostRequirements.gpu": "a sandbox has no GPU",
    "entrypoint": "a Feature's entry point is not run",
}


def sort_properties(document: Json) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the properties that are used, and the reason for each that is unsupported.

    A nested one is named as in `build.args`. Both kinds of port become numbers in `forwardPorts`.
    """
    used, unsupported = {}, {}
    for name, value in _flattened(document):
        if value is None or name in _NEEDLESS.split():
            continue
        if rule := _USED.get(name):
            if not rule.fits(value):
                raise InvalidRequestError(f"{name} must be {rule.description}.")
            used[name] = value
        elif value and (name, value) != ("hostRequirements.gpu", "optional"):
            unsupported[name[:80]] = _UNSUPPORTED.get(name, "Pinfold does not know it")
    ports = []
    for name, form in (("forwardPorts", _PORT), ("appPort", _PUBLISHED_PORT)):
        given = used.pop(name, [])
        for each in given if isinstance(given, list) else [given]:
            if (match := form.fullmatch(str(each))) and 0 < int(match[1]) <= 65535:
                ports.append(int(match[1]))
            else:
                unsupported[name] = f"{str(each)[:40]!r} is not one TCP port of the sandbox itself"
    return used | {"forwardPorts": ports}, unsupported


def _flattened(document: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in document.items():
        if name in _NESTED and isinstance(value, dict):
            yield from ((f"{name}.{inner}", each) for inner, each in value.items())
        elif name in _NESTED and value is not None:
            raise InvalidRequestError(f"{name} must be an object.")
        else:
            yield _OLD_NAMES.get(name, name), value
