"""Reads a user's small text and TOML files, as any editor may have saved them.

These files may hold secrets, so an error names the file and the line, and never quotes a value.
"""

import json
import os
import re
from typing import Any

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB, format_size

MAX_FILE_BYTES = MIB


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, with Unix line ends."""
    with open(path, "rb") as file:
        return decode_text(file.read(MAX_FILE_BYTES + 1), path)


def decode_text(content: bytes, path: str | os.PathLike[str]) -> str:
    """Do as `read_text` does, for the content of a file that has been read."""
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = _unix_lines(error.object[: error.start].decode(error.encoding)).count("\n") + 1
        cause = f"this is not {error.encoding.upper()}; save the file as UTF-8"
        raise bad_line(path, line, cause) from None
    # Files that were joined together have a byte-order mark at the start of each.
    text = re.sub("(?m)^\ufeff+", "", _unix_lines(text))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise bad_line(path, line, "there is a NUL byte; save the file as UTF-8")
    return text


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Parse a TOML file. The message of every InvalidRequestError starts with its path."""
    import tomllib

    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        cause = f'{error}. Write each key once, like key = "text", key = 1 or key = true'
    except RecursionError:
        cause = "its lists are nested too deeply"
    raise InvalidRequestError(f"{path}: it is not valid TOML: {cause}.")


def bad_line(path: str | os.PathLike[str], line: int, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{path}, line {line}: {cause}.")


def _unix_lines(text: str) -> str:
    return re.sub(r"(?<!\r)\r+\n|\r", "\n", text)
