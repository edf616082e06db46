"""A command's record has only the start of a long command line, so that listings stay cheap."""

import hashlib
import json
from collections.abc import Sequence

KEPT_CHARACTERS = 65536
_PER_ARGUMENT = 8
"""What an argument counts for besides its text, so that empty ones are not free."""
_ROOM_FOR_NOTE = 200


def abridged(argv: Sequence[str]) -> list[str]:
    """Return the command line to record, which this would not shorten again.

    A note takes the place of what is cut. Its digest tells apart two lines that start alike.
    """
    if sum(map(len, argv)) + _PER_ARGUMENT * len(argv) <= KEPT_CHARACTERS:
        return list(argv)
    kept, room = [], KEPT_CHARACTERS - _ROOM_FOR_NOTE
    for argument in argv:
        if (room := room - _PER_ARGUMENT) <= 0:
            break
        kept.append(argument[:room])
        room -= len(argument)
    digest = hashlib.sha256(json.dumps(list(argv)).encode()).hexdigest()
    return [*kept, f"(cut short: {len(argv) - 1:,} arguments in all, with the digest {digest})"]
