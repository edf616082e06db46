"""The key that detaches."""

import re

from pinfold.model.errors import InvalidRequestError

DEFAULT_DETACH_KEY = "ctrl-\\"
_CTRL = "(?:5|69|133|197)"
"""Alone, or with Caps Lock or Num Lock."""


def detach_pattern(key: str) -> re.Pattern[bytes] | None:
    """It is spelled differently once a program has asked for kitty's protocol or xterm's."""
    if key == "none":
        return None
    if not (found := re.fullmatch(r"ctrl-([a-gkln-z\\\]^_])", key.lower())):
        raise InvalidRequestError(
            f"The detach key cannot be {key!r}. Give none, or ctrl- and one of \\ ] ^ _ or a "
            "letter. H, I, J and M are taken by Backspace, Tab and Enter."
        )
    code = ord(found[1])
    spellings = (
        rf"\x{code & 0x1F:02x}",
        rf"\x1b\[{code}(?::\d*)*;{_CTRL}(?::1)?u",
        rf"\x1b\[27;5;{code}~",
    )
    return re.compile("|".join(spellings).encode())
