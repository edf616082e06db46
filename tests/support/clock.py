"""A server whose wall clock a test can set, while the machine's stays as it is."""

import contextlib

from tests.support.fork_server import ForkServer
from tests.support.server import Server, running

HOUR, DAY = 3_600_000, 86_400_000

_SITECUSTOMIZE = """
import pathlib, time

offset, real = pathlib.Path(__file__).with_name("offset_ms"), time.time_ns
time.time_ns = lambda: real() + int(offset.read_text()) * 1_000_000
time.time = lambda: time.time_ns() / 1e9
"""


class ClockedServer(Server):
    """Its `pinfold` commands see the same clock as it does."""

    def __init__(self, directory, config=""):
        super().__init__(config)
        self._offset, self._offset_ms = directory / "offset_ms", 0
        (directory / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self.env["PYTHONPATH"] = self.forks_with["PYTHONPATH"] = str(directory)
        self.step_clock(0)

    def step_clock(self, milliseconds):
        self._offset_ms += milliseconds
        self._offset.with_suffix(".new").write_text(str(self._offset_ms))
        self._offset.with_suffix(".new").replace(self._offset)


@contextlib.contextmanager
def clocked_server(directory, config=""):
    server = ClockedServer(directory, config)
    server.fork_server = ForkServer(env=server.env)
    with contextlib.closing(server.fork_server), running(server):
        yield server
