"""Declares the flags for attaching to a terminal, and recognises the detach key's bytes."""

import re
from typing import Annotated, NamedTuple

from pinfold.cli.options.declare import option
from pinfold.model.errors import InvalidRequestError

_CTRL = "(?:5|69|133|197)"
"""How kitty's protocol reports Ctrl: alone, or with Caps Lock or Num Lock."""


def detach_pattern(key: str) -> re.Pattern[bytes] | None:
    """Return a pattern for the bytes that `key` sends, or None if the key is "none".

    The bytes differ once a program has asked for kitty's keyboard protocol or xterm's.
    """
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


class AttachFlags(NamedTuple):
    """These flags belong to each command that attaches your terminal to a program in a sandbox."""

    clipboard: Annotated[
        bool, option("--clipboard", "Let programs write your clipboard. They can never read it.")
    ] = False
    detach_key: Annotated[
        str,
        option(
            "--detach-key KEY",
            "Detach with this key, such as ctrl-q, or with none. The terminal keeps running.",
            check=detach_pattern,
        ),
    ] = "ctrl-\\"
