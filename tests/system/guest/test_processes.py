import asyncio
import hashlib
import os
import random
import signal

import pytest

from pinfold.host.guest import wire
from pinfold.host.guest.channel import InputClosedError
from pinfold.host.guest.link import new_channel_number
from pinfold.host.linux.process import STANDARD_PATH
from pinfold.model.errors import (
    CapacityError,
    ExecutableNotFoundError,
    InvalidRequestError,
    TooLargeError,
    UnavailableError,
)
from pinfold.model.machine.execution import Exit, Identity, Program, Stream, TerminalSize

pytestmark = pytest.mark.anyio


async def start(guest, *argv, user="app", cwd="/tmp", **options):
    program = Program(argv, Identity(user), cwd, {"PATH": STANDARD_PATH}, **options)
    return await guest.run(new_channel_number(), program)


async def collect(channel):
    output = dict.fromkeys(Stream, b"")
    async for event in channel.events():
        if isinstance(event, Exit):
            channel.release()
            return output[Stream.STDOUT], output[Stream.STDERR], event
        output[event.stream] += event.data
    raise AssertionError


async def sh(guest, script, **options):
    return await collect(await start(guest, "sh", "-c", script, **options))


async def first_output(channel):
    (event, *_) = await channel.receive()
    return event


async def test_no_command_runs_before_the_session_is_bound(bench):
    guest = await bench.connect()
    with pytest.raises(CapacityError):
        await start(guest, "touch", "/tmp/ran")
    # Or it would exit with its link, as an unbound one does with its server.
    guest.bind("a")
    await sh(guest, "true")
    guest.close()
    assert not (bench.work / "ran").exists()


async def test_a_session_is_bound_only_once(guest, bench):
    guest.bind("other")
    await guest.closed
    again = await bench.connect()
    assert (await sh(again, "uname -n"))[0] == b"bench\n"
    again.close()


async def test_streams_stay_apart_and_the_code_is_kept(guest):
    out, err, end = await sh(guest, r"printf 'a\0\377'; printf b >&2; exit 7")
    assert (out, err, end.code, end.cause) == (b"a\0\xff", b"b", 7, None)


async def test_a_command_has_its_user_groups_and_home(guest):
    out, _, _ = await sh(guest, "id -u; id -G; echo $HOME $USER; echo x > /dev/stdout")
    assert out == b"4321\n4321 0 4322\n/tmp app\nx\n"


@pytest.mark.parametrize(
    ("user", "ids"), [("7", "7 0"), ("7:8", "7 8"), ("app:extra", "4321 4322")]
)
async def test_users_are_spelled_as_in_oci(guest, user, ids):
    assert (await sh(guest, "echo $(id -u) $(id -g)", user=user))[0].decode().strip() == ids


async def test_a_command_inherits_no_descriptor_and_no_signal_setting(guest):
    out, _, _ = await collect(await start(guest, "ls", "/proc/self/fd", user="root"))
    assert out.split() == [b"0", b"1", b"2", b"3"]
    out, _, _ = await collect(await start(guest, "grep", "^Sig[BI]", "/proc/self/status"))
    # glibc keeps signals 32 and 33 from the sanitized build.
    assert [int(mask, 16) & ~(3 << 31) for mask in out.split()[1::2]] == [0, 0]


@pytest.mark.parametrize("fd", range(3, 10))
async def test_the_guests_descriptors_cannot_be_a_working_directory(guest, fd):
    with pytest.raises(InvalidRequestError, match="cwd"):
        await start(guest, "true", user="root", cwd=f"/proc/self/fd/{fd}")


async def test_failures_to_start_name_their_cause(guest, bench):
    (bench.work / "plain").write_text("echo no")
    with pytest.raises(ExecutableNotFoundError, match="no-such-program"):
        await start(guest, "no-such-program")
    with pytest.raises(InvalidRequestError, match="Permission denied"):
        await start(guest, "./plain")
    with pytest.raises(InvalidRequestError, match="nobody-here"):
        await start(guest, "true", user="nobody-here")
    with pytest.raises(TooLargeError):
        await start(guest, "true", "x" * 200_000)


async def test_a_script_without_an_interpreter_line_runs_in_sh(guest, bench):
    (bench.work / "script").write_text('echo "got $1"')
    (bench.work / "script").chmod(0o755)
    assert (await collect(await start(guest, "./script", "it")))[0] == b"got it\n"


async def test_more_than_a_window_goes_in_and_comes_out(guest):
    data = random.Random(1).randbytes(5 * wire.OUTPUT_WINDOW + 17)
    channel = await start(guest, "cat", stdin=True)

    async def feed():
        await channel.write(data)
        channel.end_input()

    _, (out, _, end) = await asyncio.gather(feed(), collect(channel))
    assert (hashlib.sha256(out).digest(), end.code) == (hashlib.sha256(data).digest(), 0)


async def test_writing_to_a_closed_stdin_fails(guest):
    channel = await start(guest, "sh", "-c", "exec <&-; echo closed; sleep 60", stdin=True)
    await first_output(channel)
    with pytest.raises(InputClosedError):
        await channel.write(bytes(2 * wire.INPUT_WINDOW))
    channel.release()


async def test_unacknowledged_output_holds_the_command_but_not_the_others(guest, bench):
    held = await start(guest, "sh", "-c", "head -c 8000000 /dev/zero; touch finished")
    for _ in range(20):
        assert (await sh(guest, "echo hi"))[0] == b"hi\n"
    assert not (bench.work / "finished").exists()
    assert len((await collect(held))[0]) == 8_000_000


async def test_the_end_of_a_flood_comes_unacknowledged_while_its_command_runs(guest):
    script = "dd if=/dev/zero bs=4000 count=200 status=none; echo end >&2; sleep 60"
    channel, size = await start(guest, "sh", "-c", script), 0
    async with asyncio.timeout(20):
        while size < 800_004:
            size += sum(len(output.data) for output in await channel.receive())
    assert size == 800_004
    channel.release()


async def test_many_held_floods_stay_within_the_budget_and_all_finish(guest):
    floods = [await start(guest, "head", "-c", "1500000", "/dev/zero") for _ in range(40)]
    for flood in reversed(floods):
        assert len((await collect(flood))[0]) == 1_500_000


async def test_a_new_connection_carries_on_from_any_unacknowledged_offset(guest, bench):
    channel = await start(guest, "sh", "-c", "echo one; head -n 1; seq 300000", stdin=True)
    one = await first_output(channel)
    await channel.write(b"tw")
    await channel.flush()
    guest.close()

    again = await bench.connect()
    assert again.survivors == {channel.number}
    resumed = again.attach(channel.number, one.end)
    await resumed.write(b"two\n", offset=0)
    out, _, end = await collect(resumed)
    again.close()
    assert out == b"two\n" + b"".join(b"%d\n" % n for n in range(1, 300001))
    assert end.code == 0


@pytest.mark.parametrize(("scope", "left"), [("process", 2), ("group", 1), ("all", 0)])
async def test_a_signal_reaches_its_scope(guest, scope, left):
    script = "sleep 77 & setsid sleep 77 & until [ $(pgrep -xc sleep) = 2 ]; do :; done; echo; wait"
    channel = await start(guest, "sh", "-c", script)
    await first_output(channel)
    guest.signal(channel.number, signal.SIGTERM, scope)
    assert (await collect(channel))[2].code == 128 + signal.SIGTERM
    wait = f"until [ $(pgrep -xc sleep) = {left} ]; do :; done"
    assert (await sh(guest, wait, timeout_ms=20_000))[2].code == 0


async def test_a_timeout_kills_what_left_the_process_group(guest):
    out, _, end = await sh(guest, "echo so far; (setsid sleep 99 &); sleep 99", timeout_ms=500)
    assert (out, end.code, end.cause) == (b"so far\n", 137, "timeout")
    assert (await sh(guest, "pgrep -x sleep"))[0] == b""


async def test_a_daemon_may_keep_writing_after_its_command_has_ended(guest):
    daemon = "until [ -e go ]; do sleep .01; done; seq 200000 && touch survived"
    assert (await sh(guest, f"({daemon}) & echo ok"))[0] == b"ok\n"
    wait = "touch go; until [ -e survived ]; do sleep .01; done"
    assert (await sh(guest, wait, timeout_ms=20_000))[2].code == 0


async def test_a_terminal_has_a_size_that_can_change(guest):
    script = "stty -echo; stty size; read line; stty size; cat; echo end"
    channel = await start(guest, "sh", "-c", script, stdin=True, terminal=TerminalSize(100, 30))
    assert (await first_output(channel)).data.startswith(b"30 100")
    channel.resize(TerminalSize(90, 20))
    await channel.write(b"\npartial")
    channel.end_input()
    out, _, end = await collect(channel)
    assert (out.lstrip(), end.code) == (b"20 90\r\npartialend\r\n", 0)


async def test_ctrl_c_on_a_terminal_interrupts(guest):
    channel = await start(guest, "sleep", "99", stdin=True, terminal=TerminalSize(80, 24))
    await channel.write(b"\x03")
    assert (await collect(channel))[2].code == 128 + signal.SIGINT


async def test_a_fork_loop_is_killed_whole(guest):
    # Bounded, so that it harms nothing if the limit is ever missing.
    _, _, end = await sh(guest, "for i in $(seq 300); do sleep 20 & done; wait")
    assert end.cause == "process_limit"
    assert (await sh(guest, "pgrep -x sleep"))[0] == b""


async def test_a_memory_hog_is_named(guest):
    _, _, end = await sh(guest, "head -c 600000000 /dev/zero | tail -n 1 > /dev/null")
    assert (end.code, end.cause) == (137, "out_of_memory")


async def test_commands_leave_no_cgroup_behind(guest, bench):
    for _ in range(5):
        await sh(guest, "true")
    with pytest.raises(ExecutableNotFoundError):
        await start(guest, "missing")
    running = await start(guest, "sleep", "99")
    work = bench.cgroup._at("pids", "work")
    assert [e.name for e in os.scandir(work / "user-0") if e.is_dir()] == [f"{running.number:016x}"]


@pytest.mark.parametrize("address", ["127.0.0.1:8123", "[::1]:8123"])
async def test_a_port_is_dialled_with_half_close(guest, address):
    with pytest.raises(UnavailableError, match="8123"):
        await guest.dial(8123)
    echo = f"""$s = IO::Socket::IP->new(LocalAddr => "{address}", Listen => 1) or die;
        syswrite STDOUT, "ready"; $c = $s->accept; print $c $_ while sysread $c, $_, 65536"""
    await first_output(await start(guest, "perl", "-MIO::Socket::IP", "-e", echo))
    channel = await guest.dial(8123)
    data = random.Random(2).randbytes(3_000_000)

    async def feed():
        await channel.write(data)
        channel.end_input()

    _, (echoed, _, _) = await asyncio.gather(feed(), collect(channel))
    assert echoed == data


async def test_stopping_an_idle_sandbox_asks_the_guest_nothing(guest, bench):
    await sh(guest, "true")
    os.kill(bench.pid, signal.SIGSTOP)
    await asyncio.wait_for(guest.terminate(600_000), 20)
