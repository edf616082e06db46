"""Reads and writes the standard streams as bare descriptors.

That keeps the bytes exact, and leaves no buffer or lock for a thread to get stuck in.
"""

import errno
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from pinfold.model.units import KIB

_READ_BYTES = 512 * KIB
_BACKGROUND_POLL_SECONDS = 0.2
_DESCRIPTORS = {"stdin": 0, "stdout": 1, "stderr": 2}


def open_standard_streams() -> None:
    """Open /dev/null on any closed standard stream, or a socket could take its descriptor."""
    for name, descriptor in _DESCRIPTORS.items():
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, os.fdopen(null, "w" if descriptor else "r"))
        elif sys.platform == "win32":
            import msvcrt

            msvcrt.setmode(descriptor, os.O_BINARY)


def write(stream: str, data: bytes) -> None:
    descriptor, rest = _DESCRIPTORS[stream], memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Another process made the shared descriptor non-blocking.
            select.select([], [descriptor], [])
        except OSError as error:
            error.filename = stream
            raise


def stdin_chunks() -> Iterator[bytes] | None:
    """Iterate over stdin, or return None if it is /dev/null. Call this from the main thread."""
    if sys.platform == "win32":
        return _read_stdin()
    if os.path.samestat(os.fstat(0), os.stat(os.devnull)):
        return None
    # A background job that reads its terminal is stopped, unless it ignores SIGTTIN.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    widen_pipe("stdin")
    return _read_stdin()


def widen_pipe(stream: str) -> None:
    """Let a pipe hold more than 64 KiB, since each piece that passes may become a request."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(_DESCRIPTORS[stream], fcntl.F_SETPIPE_SZ, _READ_BYTES)


def _read_stdin() -> Iterator[bytes]:
    while True:
        try:
            if not (data := os.read(0, _READ_BYTES)):
                return
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno == errno.EIO and os.isatty(0):
                time.sleep(_BACKGROUND_POLL_SECONDS)  # A background job can read again after `fg`.
            elif error.errno == errno.EBADF:  # `nohup` leaves it open for writing only.
                return
            else:
                error.filename = "stdin"
                raise
        else:
            yield data


class ScreenedOutput:
    """Writes a command's output: exactly to a pipe or a file, and screened to a terminal."""

    def __init__(self, *, clipboard: bool = False) -> None:
        self._filters: dict[str, Callable[[bytes], bytes]] = {}
        for stream in ("stdout", "stderr"):
            if os.isatty(_DESCRIPTORS[stream]):
                from pinfold.cli.output.screening import Screener  # It is slow to import.

                self._filters[stream] = Screener(clipboard=clipboard).feed

    def write(self, stream: str, data: bytes) -> None:
        write(stream, self._filters[stream](data) if stream in self._filters else data)
