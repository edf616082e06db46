"""A service's log is the output of its kept runs, one after another."""

from pinfold.control.commands.spool import Spool
from pinfold.control.commands.spool_holds import Hold
from pinfold.control.commands.spool_reader import Chunk, SpoolReader
from pinfold.model.units import KIB

_LAST_WORDS_BYTES = 4 * KIB
_LAST_LINES = 20


def last_words(spool: Spool) -> str:
    """Return the last lines of a run's output, to show with its failure."""
    reader = SpoolReader(spool, Hold(max(spool.cursor - _LAST_WORDS_BYTES, 0), 0), returning=False)
    data = b""
    try:
        while pieces := reader.read(_LAST_WORDS_BYTES):
            data += b"".join(piece.data for piece in pieces if isinstance(piece, Chunk))
    finally:
        reader.close()
    return "\n".join(data.decode(errors="replace").splitlines()[-_LAST_LINES:])
