"""Patterns as in .gitignore, read as their author meant them."""

import re
import unicodedata
from collections.abc import Sequence

from pinfold.model.errors import InvalidRequestError

_FROM_HERE = re.compile(r"^(!?)\./")


class Patterns:
    """Unlike git, it takes `./a` for `/a`, and the two encodings of `é` for one."""

    def __init__(self, lines: Sequence[str], *, kind: str) -> None:
        from pathspec import GitIgnoreSpec  # Slow to import.

        try:
            self._spec = GitIgnoreSpec.from_lines(
                _FROM_HERE.sub(r"\1/", _composed(line)) for line in lines
            )
        except ValueError as error:
            raise InvalidRequestError(f"An {kind} is not a .gitignore pattern: {error}") from None

    def match(self, path: str) -> bool:
        return self._spec.match_file(_composed(path))


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
