"""Small text files, as any editor may have saved them. No error quotes what they hold."""

import codecs
import re

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB, format_size

MAX_FILE_BYTES = MIB

# UTF-32's little-endian mark starts with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


def read_text(path: str) -> str:
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}.")
    encoding = next((name for bom, name in _ENCODINGS.items() if content.startswith(bom)), "UTF-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix_lines(content[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise bad_line(path, line, f"this is not {encoding}; save the file as UTF-8") from None
    # Files that were joined together have a mark at the start of each.
    text = re.sub("(?m)^\ufeff+", "", _unix_lines(text))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise bad_line(path, line, "there is a NUL byte; save the file as UTF-8")
    return text


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def bad_line(path: str, line: int, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{path}, line {line}: {cause}.")
