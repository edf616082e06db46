"""No acknowledged write is lost, no call gets a 500, nothing leaks, and memory stays flat.

PINFOLD_SOAK_LIFECYCLES and PINFOLD_SOAK_SEED change the long run.
"""

import os

import pytest

from tests.support import leftovers
from tests.support.api import SANDBOXES, SNAPSHOTS
from tests.support.network import OTHER_PUBLIC
from tests.support.online import online_server
from tests.system.load.soak import Soak

LIFECYCLES = int(os.environ.get("PINFOLD_SOAK_LIFECYCLES", "10000"))
SEED = int(os.environ.get("PINFOLD_SOAK_SEED", "1"))

pytestmark = pytest.mark.container_only("so many emulated machines would take hours")


def test_a_short_soak(capsys):
    # Too short for caches and threads to reach their sizes, so it finds only a gross leak.
    _soak(capsys, lifecycles=100, clients=12, seed=0, most_growth_mb=10)


@pytest.mark.slow
@pytest.mark.timeout(600 + LIFECYCLES)
def test_a_long_soak(capsys):
    _soak(capsys, lifecycles=LIFECYCLES, clients=50, seed=SEED, most_growth_mb=2)


def _soak(capsys, *, most_growth_mb, **size):
    with online_server("[pool]") as server, server.internet.host.entered():
        soak = Soak(server, **size)
        soak.run()
        with capsys.disabled():
            print(f"\n{soak.summary()}")
        assert not soak.failures, "\n".join(soak.failures)
        soak.read_drives()
        for event in ("kills of the server", "kills of the gateway", "connections dropped"):
            assert soak.events[event]
        assert any(soak.drives.values())
        assert OTHER_PUBLIC not in {address for address, _ in server.internet.arrivals}

        assert server.api.everything(SANDBOXES, "sandboxes") == []
        snapshots = server.api.everything(SNAPSHOTS, "snapshots", limit=100)
        assert [each for each in snapshots if each["status"] != "deleted"] == []
        leftovers.assert_none(server)
        for table in ("sessions", "commands", "mounts", "network_logs"):
            assert leftovers.rows(server.home, f"SELECT * FROM {table}") == []
        assert soak.growth("server_mb") < most_growth_mb
        assert soak.growth("gateway_mb") < most_growth_mb
        assert soak.growth("worker_mb") < most_growth_mb
