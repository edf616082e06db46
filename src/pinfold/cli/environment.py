"""The variables of `--env` and `--env-file`. Values may be secrets, so no error quotes one."""

import codecs
import io
import os
import re

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB, format_size

MAX_FILE_BYTES = MIB

_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
_NAME_RULE = "a name has letters, digits, _, . and -, and starts with a letter or _"
# UTF-32's little-endian mark starts with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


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

    env = {}
    for binding in parse_stream(io.StringIO(_read_text(path))):
        text = binding.original.string
        line = binding.original.line + text.removesuffix(text.lstrip()).count("\n")
        if binding.error:
            raise _bad_line(path, line, "expected KEY=VALUE, with any quote closed at its end")
        if binding.key is None:
            continue
        if not re.fullmatch(_NAME, binding.key):
            raise _bad_line(path, line, f"expected KEY=VALUE, where {_NAME_RULE}")
        value = os.environ.get(binding.key) if binding.value is None else binding.value
        if value is None:
            raise _bad_line(path, line, "there is no =VALUE, and no such variable here to copy")
        env[binding.key] = value
    return env


def _read_text(path: str) -> str:
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}.")
    encoding = next((name for bom, name in _ENCODINGS.items() if content.startswith(bom)), "UTF-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_lines(content[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise _bad_line(path, line, f"this is not {encoding}; save the file as UTF-8") from None
    text = _unix_lines(text).removeprefix("\ufeff")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise _bad_line(path, line, "there is a NUL byte; save the file as UTF-8")
    return text


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def _bad_line(path: str, line: int, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{path}, line {line}: {cause}.")
