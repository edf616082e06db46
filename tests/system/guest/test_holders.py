"""What still holds a command's output when its process exits: helpers, and daemons."""

import asyncio
import signal

import pytest

from pinfold.host.guest import wire
from pinfold.host.guest.link import MAX_CHANNELS_OF_USER, new_channel_number
from pinfold.host.linux.process import STANDARD_PATH
from pinfold.model.machine.accounts import UserLimits
from pinfold.model.machine.execution import (
    Exit,
    Identity,
    Output,
    Program,
    Resources,
    TerminalSize,
    UserQuota,
)
from tests.system.guest.test_processes import collect, sh, start

# tests/system/sandbox/test_whole_output.py has the build that is shipped.
pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("program", ["sanitized"], indirect=True, scope="session"),
]

TERMINAL = TerminalSize(80, 24)
UNTIL_GO = "until [ -e go ]; do sleep .01; done"


def lines(count, prefix=b""):
    return b"".join(b"%s%d\n" % (prefix, n) for n in range(1, count + 1))


async def bash(guest, script, **options):
    async with asyncio.timeout(60):
        return await collect(await start(guest, "bash", "-c", script, **options))


async def until_exit(channel):
    while not isinstance(last := (await channel.receive())[-1], Exit):
        channel.acknowledge(last.end)
    return last


async def rest_of(channel):
    output = b""
    async with asyncio.timeout(60):
        while events := await channel.receive():
            if outputs := [each for each in events if isinstance(each, Output)]:
                output += b"".join(each.data for each in outputs)
                channel.acknowledge(outputs[-1].end)
    return output


LOOP = "while read -r line; do echo $(echo x)$line; done"
SOCKET = """socketpair(A, B, 1, 1, 0); fork or do { open STDIN, "<&B"; exec "sleep .3; cat" };
syswrite A, "1\\n" """
HELPERS = {
    "tee": ("exec > >(tee log) 2>&1; seq 100000", lines(100000)),
    "late start": ("exec > >(sleep .6; cat); seq 1", lines(1)),
    "late end": ("exec > >(cat > kept; sleep .6; cat kept); seq 9", lines(9)),
    "chain": (f"exec > >(sort -n | {LOOP}); seq 300", lines(300, b"x")),
    "for one program": ("seq 9 > >(sleep .2; cat)", lines(9)),
    "fifo": ("mkfifo p; (sleep .6; cat) < p & exec > p; seq 9", lines(9)),
    "of a job": (f"(exec > >({LOOP}); seq 300) & wait", lines(300, b"x")),
    "calls system": (
        """exec > >(perl -pe '$| = 1; system "sleep .1"'); seq 10""",
        lines(10),
    ),
    "only prints": ("exec > >(xargs -n1 sh -c 'sleep .1; echo $0'); seq 25", lines(25)),
    "reads first": ("exec > >(xargs sh -c 'sleep 1; echo $0'); seq 1", lines(1)),
    "closes its input": (
        """mkfifo p; perl -e 'open F, "p"; @all = <F>; close F; sleep 1; print @all' &
        exec > p; seq 100000""",
        lines(100000),
    ),
    "descriptor 4": (
        "exec > >(exec 4<&0 <&-; sleep .3; while read -ru 4 n; do echo $n; done); seq 9",
        lines(9),
    ),
    "socket": (f"perl -e '{SOCKET}'", lines(1)),
    "shared with a daemon": (f"exec > >(sleep .6; {LOOP}); sleep 99 & seq 300", lines(300, b"x")),
}


@pytest.mark.parametrize("helper", HELPERS)
async def test_a_helpers_output_comes_before_the_exit(guest, helper):
    script, expected = HELPERS[helper]
    out, _, end = await bash(guest, script)
    assert (out, end.code, end.lingers) == (expected, 0, "daemon" in helper)


@pytest.mark.parametrize("helper", ["tee", "late start"])
async def test_on_a_terminal_too(guest, helper):
    script, expected = HELPERS[helper]
    out, _, end = await bash(guest, script, terminal=TERMINAL)
    assert (out.replace(b"\r", b""), end.code, end.lingers) == (expected, 0, False)


async def test_a_helper_waits_for_a_slow_reader(guest):
    size = wire.OUTPUT_WINDOW + wire.MAX_EVENT_BYTES + 30_000
    script = f"exec > >(cat); sleep 99 & head -c {size} /dev/zero"
    channel = await start(guest, "bash", "-c", script)
    await asyncio.sleep(2)
    assert len((await collect(channel))[0]) == size


@pytest.mark.parametrize(
    "daemon",
    [
        "sleep 999 &",
        "yes &",
        "while :; do :; done &",
        "while :; do echo x; sleep .001; done &",
        "echo y | sleep 999 &",
        "yes | cat &",
        "echo y | while :; do echo x; sleep .05; done &",
        "exec > >(tee log); while :; do echo x; done &",
        "exec > >(tee /dev/null); yes &",
    ],
)
async def test_a_daemon_does_not_hold_its_command_open(guest, daemon):
    out, _, end = await bash(guest, f"{daemon} echo ok; exit 4")
    assert (b"ok\n" in out, end.code, end.lingers) == (True, 4, True)


async def test_nor_does_one_that_inherited_its_launchers_input(guest, bench):
    """Taken for a filter, it would be waited for until it had printed."""
    script = """echo 'fork or exec "sleep 1.8; echo late"; print "ok"' | perl; sleep .05"""
    channel = await start(guest, "bash", "-c", script)
    assert (await until_exit(channel)).lingers
    assert await rest_of(channel) == b"late\n"


@pytest.mark.slow
async def test_even_if_that_prints_for_ever(guest):
    script = """echo 'fork or exec "while :; do echo x; sleep .1; done"' | perl"""
    assert (await bash(guest, script))[2].lingers


@pytest.mark.slow
async def test_a_known_helper_may_print_for_longer_than_that(guest):
    script = "exec > >(xargs -n1 sh -c 'sleep .1; echo $0'); seq 130; sleep .1"
    assert (await bash(guest, script))[0] == lines(130)


async def test_a_daemon_that_has_let_go_does_not_linger(guest):
    channel = await start(guest, "sh", "-c", "sleep 99 > /dev/null 2>&1 &")
    assert not (await until_exit(channel)).lingers
    assert await channel.receive() == []


async def test_waiting_for_a_helper_ends_at_the_timeout_or_an_interrupt(guest):
    # Without the trap, bash ignores an interrupt that comes just as `sleep` ends by itself.
    script = "exec > >(trap exit INT; while read -r line; do echo x; sleep .1; done); seq 9999"
    assert (await bash(guest, script, timeout_ms=1000))[2].lingers
    channel = await start(guest, "bash", "-c", script)
    for _ in range(5):
        await channel.receive()
    guest.signal(channel.number, signal.SIGINT, "group")
    assert not (await asyncio.wait_for(until_exit(channel), 60)).lingers


@pytest.mark.parametrize("terminal", [None, TERMINAL])
async def test_what_a_daemon_prints_later_follows_the_exit(guest, bench, terminal):
    script = f"trap '' HUP; ({UNTIL_GO}; seq 300000) &"
    channel = await start(guest, "sh", "-c", script, terminal=terminal)
    assert (await until_exit(channel)).lingers
    (bench.work / "go").touch()
    assert (await rest_of(channel)).replace(b"\r", b"") == lines(300000)


async def test_the_end_of_a_terminal_hangs_up_or_ends_the_input_of_what_is_left(guest):
    script = "sleep 999 & (trap '' HUP; touch deaf; cat <&2) & until [ -e deaf ]; do :; done"
    channel = await start(guest, "sh", "-c", script, terminal=TERMINAL)
    assert await rest_of(channel) == b""
    gone = "while pgrep 'sleep|cat' || pgrep -f 'guest [t]erminal'; do :; done"
    assert (await sh(guest, gone, user="root", timeout_ms=20_000))[2].code == 0


async def test_a_new_connection_carries_on_after_the_exit(guest, bench):
    script = f"({UNTIL_GO}; echo one; until [ -e on ]; do sleep .01; done; echo two) &"
    channel = await start(guest, "sh", "-c", script)
    await until_exit(channel)
    (bench.work / "go").touch()
    [one] = await channel.receive()
    guest.close()
    again = await bench.connect()
    assert again.survivors == {channel.number}
    (bench.work / "on").touch()
    assert await rest_of(again.attach(channel.number, one.end)) == b"two\n"
    again.close()


async def test_a_stop_delivers_what_a_daemon_says_last(guest):
    daemon = "trap 'echo bye; exit' TERM; touch ready; sleep 99 & wait"
    script = f'exec > >(cat); sh -c "{daemon}" & until [ -e ready ]; do :; done; sleep .1'
    channel = await start(guest, "bash", "-c", script)
    await until_exit(channel)
    await guest.terminate(30_000)
    guest.close()
    assert await rest_of(channel) == b"bye\n"


@pytest.mark.slow
async def test_past_the_limit_a_users_oldest_daemon_is_silenced_and_lives(guest, bench):
    async def leave(daemon, identity):
        program = Program(["sh", "-c", f"({daemon}) &"], identity, "/tmp", {"PATH": STANDARD_PATH})
        channel = await guest.run(new_channel_number(), program)
        assert (await until_exit(channel)).lingers
        return channel

    assert wire.MAX_LINGERING > MAX_CHANNELS_OF_USER
    bench.cgroup.limit(Resources(vcpus=1, memory_mib=256, processes=400, disk_bytes=0))
    user = Identity("app", UserQuota(7, UserLimits(memory_mib=0, vcpus=0, processes=0), uid=1000))
    others = await leave(f"{UNTIL_GO}; echo heard", Identity("root"))
    oldest = await leave(f"{UNTIL_GO}; seq 300000 && touch survived", user)
    for _ in range(wire.MAX_LINGERING - 1):
        await leave("exec sleep 99", user)
    (bench.work / "go").touch()
    assert (await rest_of(oldest), await rest_of(others)) == (b"", b"heard\n")
    wait = "until [ -e survived ]; do sleep .01; done"
    assert (await sh(guest, wait, timeout_ms=20_000))[2].code == 0
