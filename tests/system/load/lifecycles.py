"""What the soak's clients do. Each lifecycle checks its own results, and deletes what it made."""

import random
import time

from tests.support.api import SANDBOXES
from tests.system.load.unreliable import RefusedError, Sandbox

ALLOWED, DENIED = "allowed.test", "denied.test"
WEIGHTS = {
    "command": 30,
    "output": 8,
    "abandon": 8,
    "network": 16,
    "drive": 20,
    "resume": 8,
    "fork": 4,
    "snapshot": 3,
    "expire": 3,
}
_HOME = "/home/app"
_PATIENCE_S = 120


class Lifecycle:
    def __init__(self, soak, client, number):
        self._soak, self._client, self._name = soak, client, f"soak-{number}"
        self._chance = client.chance = random.Random(f"{soak.seed} {number}")
        self._content = self._chance.randbytes(self._chance.choice((10, 1000, 100_000)))

    def command(self):
        """However often it is asked for, it runs once."""
        box = self._create()
        assert box.run("echo x >> runs; cat runs", idempotencyKey="once") == (0, "x\n")
        box.delete()

    def output(self):
        box = self._create()
        expected = "".join(f"{number}\n" for number in range(1, 20_001))
        code, output = box.run("seq 10000; sleep 0.3; seq 10001 20000; exit 7", idempotencyKey="k")
        assert (code, len(output), output == expected) == (7, len(expected), True), output[-200:]
        box.delete()

    def abandon(self):
        """Deleted with its commands running."""
        box = self._create(ports=[8080])
        box.start("sleep 999 & sleep 999")
        self._client.call("GET", f"{SANDBOXES}?limit=5")
        box.delete()

    def network(self):
        began = time.monotonic()
        box = self._create(networkPolicy={"allow": [ALLOWED]})
        script = f"wget -qO- {DENIED}; wget -qO- {ALLOWED}/{self._name}"
        while f'"path": "/{self._name}"' not in (output := box.run(script, timeout=20_000)[1]):
            assert self._soak.gateway_was_down(since=began), output
            assert time.monotonic() < began + _PATIENCE_S, output
            self._soak.tally("fetches without a gateway")
            time.sleep(0.5)
        box.delete()

    def drive(self):
        """Adds a file to a drive that all clients share or, if that has a writer, reads it."""
        drive = self._chance.choice(list(self._soak.drives))
        acknowledged = set(self._soak.drives[drive])
        try:
            box = self._create(mounts={"/drive": {"drive": drive}})
        except RefusedError as error:
            if error.code != "drive_attached":
                raise
            self._soak.tally("drive readers")
            self._read_drive(drive, acknowledged)
            return
        _assert_holds(box, self._soak.drives[drive])
        box.write("/drive", self._name, f"{self._name}\n".encode())
        self._soak.drives[drive].add(self._name)
        self._soak.tally("drive writers")
        if self._chance.random() < 0.3:
            box.stop()
        box.delete()

    def read_drives(self):
        for drive, acknowledged in self._soak.drives.items():
            self._read_drive(drive, acknowledged)

    def resume(self):
        box = self._create_with_file()
        box.stop()
        box.resume()
        self._assert_file_and_delete(box)

    def fork(self):
        box = self._create_with_file()
        self._assert_file_and_delete(box.fork())
        box.delete()

    def snapshot(self):
        box = self._create_with_file()
        source = {"type": "snapshot", "snapshotId": box.snapshot()}
        self._assert_file_and_delete(Sandbox(self._client, f"{self._name}-copy", source=source))
        box.delete()

    def expire(self):
        box = self._create(timeout=1000, persistent=True)
        deadline = time.monotonic() + _PATIENCE_S
        while (status := box.status()) != "stopped":
            assert status in ("running", "stopping"), status
            assert time.monotonic() < deadline, status
            time.sleep(0.5)
        box.delete()

    def _create(self, **body):
        usual = {"image": "tiny", "persistent": False, "timeout": 3_600_000}
        return Sandbox(self._client, self._name, **usual | body)

    def _create_with_file(self):
        box = self._create(persistent=True)
        box.write(_HOME, "file", self._content)
        return box

    def _assert_file_and_delete(self, box):
        assert box.read(f"{_HOME}/file") == self._content, "an acknowledged write was lost"
        box.delete()

    def _read_drive(self, drive, acknowledged):
        try:
            box = self._create(mounts={"/drive": {"drive": drive, "mode": "snapshot"}})
        except RefusedError as error:
            if error.code != "drive_not_initialized" or acknowledged:
                raise
            return
        _assert_holds(box, acknowledged)
        box.delete()


def _assert_holds(box, acknowledged):
    """Each file has its own name in it."""
    lost = acknowledged - set(box.run("cat /drive/*")[1].split())
    assert not lost, f"acknowledged writes were lost: {sorted(lost)}"
