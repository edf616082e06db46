"""Servers from Debian's registry, and a sandbox that is hard at work, go through many restores."""

import pytest

from tests.support.server import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.container_only("of CRIU")]

_START = """
    /usr/lib/postgresql/*/bin/initdb -A trust /tmp/db
    /usr/lib/postgresql/*/bin/pg_ctl -D /tmp/db -l /tmp/db.log -o '-k /tmp' -w start
    pgbench -h localhost -i postgres
    redis-server --daemonize yes --save ''
    tmux new -d top
"""
_WORK = """
    pgbench -h localhost -c 4 -T 9999 postgres > /tmp/pgbench 2>&1 &
    redis-benchmark -l -c 4 -t incr -q > /dev/null &
    echo 'int main(void) { return 0; }' > /tmp/a.c
    while gcc -o /tmp/a /tmp/a.c && /tmp/a; do echo >> /tmp/built; done
"""
_PROGRESS = """
    psql -h localhost -Atc 'select count(*) from pgbench_history' postgres
    redis-cli get counter:__rand_int__; wc -l < /tmp/built
"""


def progress(box):
    return [int(each) for each in box.run("sh", "-c", _PROGRESS).stdout.split()]


def assert_all_go_on(box):
    before = eventually(lambda: len(found := progress(box)) == 3 and found)
    eventually(lambda: all(now > then for now, then in zip(progress(box), before, strict=True)))
    assert "error" not in box.sh("cat /tmp/pgbench; pgrep -x top")


def test_busy_databases_and_builds_go_on_through_pauses_restarts_and_forks(start_server):
    server = start_server("[network]", image=False)
    server.cli("setup")
    box = server.connect().api.create(
        image="default", pausable=True, networkPolicy={"presets": ["apt"]}, timeout=1_800_000
    )
    install = "apt-get update; apt-get install -y --no-install-recommends postgresql redis-server"
    assert box.finish(box.start("sh", "-ec", install, sudo=True)).code == 0
    box.sh(_START)
    box.start("sh", "-c", _WORK)
    for _ in range(10):
        assert_all_go_on(box)
        box.api.post(f"{box.extras_path}/pause")
        server.restart()
        box.api = server.api
        assert box.resume().session["pinfoldRestore"]["code"] == "restored", box.session
    for _ in range(10):
        fork = box.fork(withMemory=True)
        assert_all_go_on(fork)
        fork.delete()
    assert_all_go_on(box)
