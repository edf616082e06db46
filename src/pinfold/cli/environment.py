"""The variables of `--env` and `--env-file`. Values may be secrets, so no error quotes one."""

import io
import os
import re

from pinfold.model.errors import InvalidRequestError

_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
_NAME_RULE = "a name has letters, digits, _, . and -, and starts with a letter or _"
_CURLY_QUOTED = r"[\u2018-\u201e][^\n]*[\u2018-\u201e](\s+#.*)?"


def gather_env(assignments: list[str] | None, files: list[str] | None) -> dict[str, str] | None:
    """Later ones win, and `--env` wins over every file."""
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
    from dotenv.parser import parse_stream

    from pinfold.model.text_files import bad_line, read_text

    env = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        text = binding.original.string
        line = binding.original.line + text.removesuffix(text.lstrip()).count("\n")
        if binding.error:
            raise bad_line(path, line, "expected KEY=VALUE, with any quote closed at its end")
        if binding.key is None:
            continue
        if not re.fullmatch(_NAME, binding.key):
            raise bad_line(path, line, f"expected KEY=VALUE, where {_NAME_RULE}")
        if re.fullmatch(_CURLY_QUOTED, text.partition("=")[2].strip()):
            cause = "the value is in curly quotes; use straight ones, around them if they belong"
            raise bad_line(path, line, cause)
        value = os.environ.get(binding.key) if binding.value is None else binding.value
        if value is None:
            raise bad_line(path, line, "there is no =VALUE, and no such variable here to copy")
        env[binding.key] = value
    return env
