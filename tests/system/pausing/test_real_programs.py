"""Real servers, a notebook's kernel and an editor live through pauses, and through forks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from tests.support.real_programs import remember, sh, start_programs
from tests.support.server import Server, scaled
from tests.system.pausing.conftest import client_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(scaled(2400, microvm=14400))]

INSTALL = """
apt-get update
apt-get install -y --no-install-recommends postgresql redis-server python3-ipykernel
"""


@pytest.fixture
def own(criu):
    private = Server("[network]")
    try:
        private.cli("setup")
        yield private.connect()
    finally:
        log = private.remove()
    assert "Traceback" not in log, log


def test_they_survive_ten_pauses_and_ten_forks_diverge(own):
    box = pinfold.Sandbox.create(
        image="default",
        pausable=True,
        memory="1G",
        timeout="4h",
        network=pinfold.NetworkPolicy(presets=["apt"]),
        client=client_of(own),
    )
    sh(box, INSTALL, sudo=True)
    psql_id, words = start_programs(box), []
    for number in range(10):
        box.pause()
        own.kill() if number % 2 else own.stop()
        own.start()
        remember(box, psql_id, f"pause{number}", words)
        words.append(f"pause{number}")

    forks = [box.fork(with_memory=True) for _ in range(5)]
    box.pause()
    with ThreadPoolExecutor(2) as threads:
        forks += threads.map(lambda _: box.fork(with_memory=True), range(5))
    for number, each in enumerate([*forks, box]):
        remember(each, psql_id, f"fork{number}", words)
