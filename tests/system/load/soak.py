"""Many clients at once, while the server and the gateway are killed, and then in peace.

The seed fixes what each lifecycle does, and after how many of them each kill comes. How they
interleave is the machine's choice.
"""

import math
import os
import random
import signal
import statistics
import subprocess
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tests.support.network import OTHER_PUBLIC
from tests.support.server import eventually
from tests.system.load.lifecycles import ALLOWED, DENIED, WEIGHTS, Lifecycle
from tests.system.load.unreliable import Client

_STORMY_SHARE = 0.4
"""Of the lifecycles. The rest see no kill, since a restart would hide a leak of memory."""
_LIFECYCLES_PER_KILL = 100
_CLIENTS_PER_DRIVE = 3
_GATEWAY_RECOVERY_S = 20
_MOST_FAILURES = 10


class Sample(NamedTuple):
    finished: int
    seconds: float
    server_mb: float
    gateway_mb: float
    worker_mb: float
    descriptors: int


class Soak:
    def __init__(self, server, *, lifecycles, clients, seed):
        self.seed = seed
        self.failures = []
        self.drives = {f"drive-{n}": set() for n in range(math.ceil(clients / _CLIENTS_PER_DRIVE))}
        """The files whose writing was acknowledged."""
        self.events, self.kinds = Counter(), Counter()
        self._server, self._lifecycles, self._clients = server, lifecycles, clients
        self._chance = random.Random(seed)
        # Dealt from whole decks, so that even a short run has every kind.
        deck, kinds = list(Counter(WEIGHTS).elements()), []
        while len(kinds) < lifecycles:
            kinds += self._chance.sample(deck, len(deck))
        self._waiting = enumerate(kinds[:lifecycles])
        self._lock = threading.Lock()
        self._gateway_killed_at = -math.inf
        self._calm = []
        """Samples since the last kill."""

    def run(self):
        self._server.internet.dns.add(ALLOWED)
        self._server.internet.dns.add(DENIED, OTHER_PUBLIC)
        for drive in self.drives:
            self._server.api.drive(drive, keepVersions=3)
        self._began = time.monotonic()
        with ThreadPoolExecutor(self._clients) as pool:
            clients = [pool.submit(self._be_a_client) for _ in range(self._clients)]
            try:
                self._oversee(clients)
            finally:
                self._waiting = iter(())
        for client in clients:
            client.result()
        self._seconds = time.monotonic() - self._began

    def read_drives(self):
        with closing(Client(self._server, self.tally)) as client:
            Lifecycle(self, client, "last").read_drives()

    def tally(self, event):
        with self._lock:
            self.events[event] += 1

    def gateway_was_down(self, *, since):
        return since < self._gateway_killed_at + _GATEWAY_RECOVERY_S

    def growth(self, field):
        """From the third quarter of the calm to the last. Bounded buffers fill in the first two."""
        first, last = self._calm[0].finished, self._calm[-1].finished
        quarters = [[], [], [], []]
        for sample in self._calm:
            quarter = 4 * (sample.finished - first) // (last - first + 1)
            quarters[quarter].append(getattr(sample, field))
        return statistics.median(quarters[3]) - statistics.median(quarters[2])

    def summary(self):
        count, seconds = self.kinds.total(), self._seconds
        lines = [
            f"Seed {self.seed}: {count:,} lifecycles from {self._clients} clients in "
            f"{seconds:.0f} s, {count / seconds:.1f} a second. {len(self.failures)} failed.",
            *(
                ", ".join(f"{number:,} {name}" for name, number in counts.most_common())
                for counts in (self.kinds, self.events)
            ),
            "After the last kill:",
            "lifecycles  seconds  server MB  gateway MB  worker MB  descriptors",
        ]
        step = max(len(self._calm) // 12, 1)
        lines += [
            "{:10,} {:8.0f} {:10.1f} {:11.1f} {:10.1f} {:12}".format(*s) for s in self._calm[::step]
        ]
        return "\n".join(lines)

    def _be_a_client(self):
        with closing(Client(self._server, self.tally)) as client:
            while len(self.failures) < _MOST_FAILURES:
                with self._lock:
                    number, kind = next(self._waiting, (None, None))
                if kind is None:
                    return
                try:
                    getattr(Lifecycle(self, client, number), kind)()
                except Exception:
                    self.failures.append(f"soak-{number} ({kind}): {traceback.format_exc()}")
                    client.close()
                with self._lock:
                    self.kinds[kind] += 1

    def _oversee(self, clients):
        def wait_for(count):
            while self._finished() < count:
                if all(client.done() for client in clients):
                    return False
                time.sleep(0.05)
            return True

        stormy = int(self._lifecycles * _STORMY_SHARE)
        kills = 2 * math.ceil(stormy / _LIFECYCLES_PER_KILL / 2)
        victims = self._chance.sample([self._kill_server, self._kill_gateway] * (kills // 2), kills)
        for number, kill in enumerate(victims):
            if wait_for(stormy * (number + self._chance.random()) / kills):
                kill()
        gateway = eventually(self._server.gateway_pid)
        find = ["pgrep", "-P", str(self._server.pid), "-f", "pinfold.host.worker"]
        worker = int(subprocess.check_output(find))
        while wait_for(self._finished() + 1):
            self._calm.append(self._sample(gateway, worker))

    def _finished(self):
        with self._lock:
            return self.kinds.total()

    def _kill_server(self):
        self._server.kill()
        self._server.start()
        self.tally("kills of the server")

    def _kill_gateway(self):
        pid = eventually(self._server.gateway_pid)
        self._gateway_killed_at = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: self._server.gateway_pid() != pid)
        self.tally("kills of the gateway")

    def _sample(self, gateway, worker):
        server = self._server.pid
        return Sample(
            self._finished(),
            time.monotonic() - self._began,
            _resident_mb(server),
            _resident_mb(gateway),
            _resident_mb(worker),
            sum(len(os.listdir(f"/proc/{each}/fd")) for each in (server, worker)),
        )


def _resident_mb(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6
