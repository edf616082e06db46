"""A service's log spans its runs, stays small, and never holds the service up."""

from contextlib import closing

import pinfold
from pinfold.control.commands.history import KEPT_RUNS
from pinfold.model.units import MIB
from tests.support.server import TINY, eventually
from tests.system.services.programs import IDLE, log_of, refused


def test_it_is_followed_through_restarts_and_sessions_until_the_service_is_removed(sandbox):
    sandbox.services.add("talk", f"echo é >&2; {IDLE}", shell=True, wait=False)
    with closing(sandbox.services.logs("talk", follow=True)) as entries:

        def next_output():
            return next((e.stream, e.text) for e in entries if e.stream != "notice")

        assert next_output() == ("stderr", "é\n")
        sandbox.services.restart("talk", wait=False)
        assert next_output() == ("stderr", "é\n")
        sandbox.stop()
        sandbox.resume()
        assert next_output() == ("stderr", "é\n")
        sandbox.services.remove("talk")
        assert [each.text for each in entries] == ["The service exited with code 143."]
    assert isinstance(refused(log_of, sandbox, "talk"), pinfold.NotFoundError)
    sandbox.services.add("talk", ["sleep", "777"], wait=False)
    assert log_of(sandbox, "talk") == ""


def test_only_the_latest_runs_are_kept_and_other_commands_stay(sandbox, server):
    mine = sandbox.run(["echo", "mine"]).command.id
    count = "echo x >> runs; wc -l < runs"
    sandbox.services.add("once", count, shell=True, restart="never")
    for _ in range(KEPT_RUNS + 2):
        sandbox.services.wait("once")
        sandbox.services.restart("once", wait=False)
    sandbox.services.wait("once")
    eventually(lambda: len([*sandbox.commands()]) == KEPT_RUNS + 1)
    assert sandbox.get_command(mine).result().stdout == b"mine\n"
    ended = "[The service exited with code 0.]"
    sandbox.stop()
    assert log_of(sandbox, "once").startswith(f"4\n{ended}5\n")
    assert log_of(sandbox, "once", tail=2) == f"12\n{ended}13\n{ended}"
    assert sandbox.refresh().status == "stopped"


def test_a_chatty_service_neither_waits_for_a_stalled_reader_nor_fills_the_disk(client, server):
    with pinfold.Sandbox.create(image=TINY, disk="16M", client=client) as sandbox:
        mine = sandbox.run("seq 100000", shell=True)
        flood = f"until [ -e go ]; do sleep 0.02; done; yes | head -c {20 * MIB}; echo last; {IDLE}"
        sandbox.services.add("flood", f"echo first; {flood}", shell=True, wait=False)
        run = sandbox.get_command(eventually(lambda: sandbox.services.get("flood").command_id))
        with run.output() as stalled:
            assert next(iter(stalled)).data == b"first\n"
            sandbox.files.write("go", "")
            eventually(lambda: log_of(sandbox, "flood", tail=1) == "last\n")
        assert "of output is no longer kept." in log_of(sandbox, "flood")
        [spool] = server.home.glob(f"output/*/{run.id}")
        assert sum(each.stat().st_size for each in spool.iterdir()) < MIB
        assert sandbox.get_command(mine.command.id).result().stdout == mine.stdout
