"""Real databases across a stop. Installing them is the only traffic, to the package registry."""

import pytest

from tests.support.server import eventually

REDIS = "redis-server --daemonize yes --dir . && until redis-cli ping; do sleep .1; done"
POSTGRES = "sudo service postgresql start && until pg_isready; do sleep .1; done"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_redis_and_postgresql_shut_down_cleanly(start_server):
    server = start_server("[network]", image=False)
    server.cli("setup")
    policy = {"presets": ["apt"]}
    box = server.connect().api.create(image="default", timeout=900_000, networkPolicy=policy)
    box.sh("apt-get update -qq && apt-get install -qqy redis-server postgresql", sudo=True)
    box.sh(f"{REDIS}; redis-cli set k 42; {POSTGRES}")
    box.stop()
    control = "/usr/lib/postgresql/*/bin/pg_controldata /var/lib/postgresql/*/main"
    assert box.resume().sh(f"{control} | grep state:", sudo=True).endswith(" shut down\n")
    box.sh(REDIS)
    assert eventually(lambda: box.sh("redis-cli get k") == "42\n")
