"""Gathers the variables of `--env` and `--env-file`. No error quotes a value: it may be secret."""

import os
import re

from pinfold.model.errors import InvalidRequestError

_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
_NAME_RULE = "a name has letters, digits, _, . and -, and starts with a letter or _"


def gather_env(assignments: list[str] | None, files: list[str] | None) -> dict[str, str] | None:
    """Return the variables, or None. Later ones win, and `--env` wins over every file."""
    env: dict[str, str] = {}
    for path in files or ():
        env |= _read_file(path)
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not re.fullmatch(_NAME, name):
            raise InvalidRequestError(f"--env takes KEY=VALUE or KEY, where {_NAME_RULE}.")
        if not equals and name not in os.environ:
            raise InvalidRequestError(f"--env {name} has no value and is not set here to copy.")
        env[name] = value if equals else os.environ[name]
    return env or None


def _read_file(path: str) -> dict[str, str]:
    from pinfold.model.io.env_file import read_assignments
    from pinfold.model.io.text_files import bad_line

    env = {}
    for line, name, given in read_assignments(path):
        if not re.fullmatch(_NAME, name):
            raise bad_line(path, line, f"expected KEY=VALUE, where {_NAME_RULE}")
        value = os.environ.get(name) if given is None else given
        if value is None:
            raise bad_line(path, line, "there is no =VALUE, and no such variable here to copy")
        env[name] = value
    return env
