"""A reader that is owed output gets all of it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from tests.support.relay import Relay
from tests.support.server import eventually
from tests.system.output.conftest import count_bytes, output_on_disk, sandbox_on, zeroes

MIB = 1 << 20


def test_a_stalled_reader_gets_everything_across_a_restart(start_server, cli_of):
    server = start_server()
    sandbox = sandbox_on(server)
    process = cli_of(server).spawn("exec", "-n", sandbox.name, "sh", "-c", zeroes(160))
    eventually(lambda: output_on_disk(server, sandbox) >= 64 * MIB)
    server.restart()
    time.sleep(12)  # Longer than an unknown reader is waited for.
    assert (count_bytes(process.stdout), process.wait()) == (160 * MIB, 0)


@pytest.mark.parametrize("restart", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_paused_readers_outlast_the_pruning_of_their_commands(start_server, cli_of, restart):
    server = start_server()
    sandbox, cli = sandbox_on(server), cli_of(server)
    detached = sandbox.start(zeroes(47), shell=True)
    readers = [
        cli.spawn("logs", "--follow", sandbox.name, detached.id),
        cli.spawn("exec", "-n", sandbox.name, "sh", "-c", zeroes(47)),
    ]
    assert [each.stdout.read(1) for each in readers] == [b"\0"] * 2
    unread = sandbox.run(["echo", "unread"]).command
    eventually(lambda: all(each.info.exit_code == 0 for each in sandbox.commands()))
    if restart:
        server.restart()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: sandbox.run(["true"]), range(1100)))
    assert unread.id not in [each.id for each in sandbox.commands()]
    for each in readers:
        assert (1 + count_bytes(each.stdout), each.wait()) == (47 * MIB, 0)
    eventually(lambda: not list(server.home.glob(f"output/*/{detached.id}")))


def test_bytes_that_were_sent_but_never_arrived_are_sent_again(server):
    """The room is small, so all that the connection's buffers hold could have been dropped."""
    with sandbox_on(server, disk="16M") as sandbox, Relay(server.url) as relay:
        relay.cut_after = 3 * MIB
        client = pinfold.Client(url=relay.url, token=server.token)
        relayed = pinfold.Sandbox.get(sandbox.name, client=client)
        with relayed.stream(zeroes(40), shell=True) as output:
            total = 0
            for chunk in output:
                total += len(chunk.data)
                time.sleep(len(chunk.data) / (40 * MIB))
        assert (total, relay.cuts > 10) == (40 * MIB, True)


def test_a_stop_takes_nothing_from_a_stalled_reader_nor_waits_for_it(server):
    script = f"trap '{zeroes(20)}; echo saved >/tmp/f; echo bye; exit 0' TERM; yes & wait"
    with sandbox_on(server, persistent=True) as sandbox:
        with sandbox.stream(script, shell=True) as output:
            eventually(lambda: output_on_disk(server, sandbox) >= 64 * MIB)
            sandbox.stop()
            seen, tail = 0, b""
            with pytest.raises(pinfold.CommandInterruptedError) as raised:  # noqa: PT012
                for chunk in output:
                    seen, tail = seen + chunk.data.count(0), (tail + chunk.data)[-4:]
        assert (seen, tail, raised.value.command.exit_code) == (20 * MIB, b"bye\n", 0)
        assert sandbox.files.read_bytes("/tmp/f") == b"saved\n"


@pytest.mark.parametrize("saves", [False, True])
def test_a_command_that_had_ended_behind_a_stalled_reader_was_not_cut_short(server, saves):
    with sandbox_on(server, disk="16M", persistent=saves) as sandbox:
        # The writer stops once the server does, with the rest of its output still in the guest.
        script = f"while :; do {zeroes(1)} & sleep .5; kill $! 2>/dev/null && break; done; : >done"
        with sandbox.stream(script, shell=True) as output:
            eventually(lambda: sandbox.files.exists("done"))
            time.sleep(1)
            assert output.command.refresh().exit_code is None
            sandbox.stop()
            assert sum(len(chunk.data) for chunk in output) > 4 * MIB
        assert (output.command.info.exit_code, output.command.info.exit_reason) == (0, None)


def test_a_command_whose_client_has_died_can_be_killed_at_once(server, cli_of):
    with sandbox_on(server) as sandbox:
        process = cli_of(server).spawn("exec", "-n", sandbox.name, "yes")
        eventually(lambda: output_on_disk(server, sandbox) >= 64 * MIB)
        process.kill()
        (command,) = sandbox.commands()
        command.kill()
        assert command.wait(timeout=30) == 143


def test_logs_fails_if_a_part_was_dropped(server, cli_of):
    with sandbox_on(server) as sandbox:
        sandbox.start(f"{zeroes(90)}; echo last", shell=True).wait()
        done = cli_of(server)("logs", sandbox.name, exits=1)
    assert done.stdout.endswith(b"last\n")
    assert b"no longer keeps" in done.stderr
