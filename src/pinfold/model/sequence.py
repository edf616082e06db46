"""The sequence is the counter that puts ids in order.

It follows the clock in microseconds, so that ids from different machines interleave sensibly, but
it never goes back when the clock does.
"""

import threading
import time

_lock = threading.Lock()
_latest = 0


def next_in_sequence() -> int:
    """Return a number above all that were returned before or passed to `continue_after`."""
    global _latest
    with _lock:
        _latest = max(_latest + 1, time.time_ns() // 1000)
        return _latest


def continue_after(number: int) -> None:
    """Make all later numbers greater than `number`, which an earlier process gave out."""
    global _latest
    with _lock:
        _latest = max(_latest, number)
