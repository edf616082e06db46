"""A graceful stop. The grace is longer than a test may take, unless its end is the point."""

import asyncio
import gzip
import signal

import pytest

from pinfold.host.guest.files import Files
from pinfold.model.errors import SandboxStoppedError
from pinfold.model.machine.execution import FileEntry, Identity, TerminalSize
from tests.system.guest.test_processes import collect, sh, start

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("program", ["sanitized", "version 1"], indirect=True, scope="session"),
]

# Its helper would die if it got TERM too, and it would if nothing read its output.
SAVER = """trap 'sleep .3 && echo saving && echo saved >> state; exit 3' TERM
touch ready; while :; do sleep 100 & wait; done"""


@pytest.fixture(autouse=True)
def saver(bench):
    (bench.work / "saver").write_text(SAVER)


async def exists(path):
    async with asyncio.timeout(30):
        while not path.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def stop(guest, bench):
    await exists(bench.work / "ready")
    await asyncio.sleep(0.1)  # A child that has yet to execute its program has its shell's traps.
    async with asyncio.timeout(30):
        await guest.terminate(600_000)
    guest.close()


@pytest.mark.parametrize(
    "script",
    [
        "exec bash saver > log",
        "exec > >(tee log) 2>&1; exec bash saver",
        "exec > >(cat | while read -r line; do echo $(echo $line); done > log); exec bash saver",
    ],
)
async def test_a_trap_runs_with_its_helpers_and_is_heard(guest, bench, script):
    channel = await start(guest, "bash", "-c", script)
    await stop(guest, bench)
    assert (await collect(channel))[2].code == 3
    assert [(bench.work / name).read_text() for name in ("log", "state")] == ["saving\n", "saved\n"]


async def test_a_pipeline_outlives_the_shell_that_made_it(guest, bench):
    await start(guest, "sh", "-c", "bash saver | cat | gzip > log.gz")
    await stop(guest, bench)
    assert (bench.work / "state").exists()
    assert gzip.decompress((bench.work / "log.gz").read_bytes()) == b"saving\n"


async def test_a_reader_does_not_take_a_cut_input_for_a_whole_one(guest, bench):
    await start(guest, "sh", "-c", "(touch ready; sleep 100) | (cat; touch whole)")
    await stop(guest, bench)
    assert not (bench.work / "whole").exists()


async def test_a_reader_that_outlives_its_writer_is_told_too(guest, bench):
    writer = "trap exit TERM; sleep 100 & wait"
    await start(guest, "sh", "-c", f"sh -c '{writer}' | bash saver")
    await stop(guest, bench)
    assert (bench.work / "state").exists()


async def test_a_reader_has_time_to_save_though_its_writer_stays(guest, bench):
    reader = "trap 'sleep 1; touch state; exit' TERM; touch ready; cat"
    (bench.work / "reader").write_text(reader)
    await start(guest, "sh", "-c", "(trap : TERM; while :; do sleep 1; done) | bash reader")
    await exists(bench.work / "ready")
    await asyncio.sleep(0.1)
    await guest.terminate(4000)
    assert (bench.work / "state").exists()


async def test_daemons_of_every_user_are_reached_even_if_stopped(guest, bench):
    await sh(guest, "setsid sleep 100 >&- 2>&- &", user="root")
    script = "setsid bash saver > /dev/null 2>&1 & until [ -e ready ]; do :; done; kill -STOP $!"
    await sh(guest, script)
    await stop(guest, bench)
    assert (bench.work / "state").exists()


@pytest.mark.parametrize("shell", ["bash --norc", "dash", "busybox ash"])
async def test_a_terminals_shell_exits_after_its_job_and_starts_no_other(guest, bench, shell):
    channel = await start(guest, *shell.split(), stdin=True, terminal=TerminalSize(80, 24))
    await channel.write(b"bash saver; touch next\n")
    await stop(guest, bench)
    out, _, end = await collect(channel)
    assert (b"saving" in out, end.code) == (True, 128 + signal.SIGHUP)
    assert ((bench.work / "state").exists(), (bench.work / "next").exists()) == (True, False)


async def test_on_a_terminal_a_wrappers_death_does_not_hang_up_its_program(guest, bench):
    await start(guest, "sh", "-c", "bash saver; true", terminal=TerminalSize(80, 24))
    await stop(guest, bench)
    assert (bench.work / "state").exists()


async def test_on_a_terminal_a_trap_for_hup_runs(guest, bench):
    script = SAVER.replace("TERM", "HUP")
    await start(guest, "bash", "-c", script, terminal=TerminalSize(80, 24))
    await stop(guest, bench)
    assert (bench.work / "state").exists()


async def test_what_ignores_the_signal_is_left_to_the_kill(guest, bench):
    await start(guest, "sh", "-c", "trap '' TERM; touch ready; exec sleep 100")
    await exists(bench.work / "ready")
    await guest.terminate(300)
    assert (await sh(guest, "pgrep -xc sleep"))[0] == b"1\n"


async def test_a_second_server_waits_for_the_same_stop(guest, bench):
    trap = "echo told >> log; until [ -e go ]; do sleep .01; done; exit 3"
    script = f"trap '{trap}' TERM; touch ready; sleep 100 & wait"
    channel = await start(guest, "bash", "-c", script)
    first = asyncio.create_task(stop(guest, bench))
    await exists(bench.work / "log")
    again = await bench.connect()
    await first
    resumed = again.attach(channel.number, 0)
    second = asyncio.create_task(again.terminate(600_000))
    await asyncio.sleep(0.2)
    assert not second.done()
    (bench.work / "go").touch()
    await asyncio.wait_for(second, 30)
    again.close()
    assert ((await collect(resumed))[2].code, (bench.work / "log").read_text()) == (3, "told\n")


async def test_an_upload_is_told_that_the_session_ended(guest, bench):
    async def pieces():
        yield FileEntry("d/f", 0o100644, 1 << 20)
        yield bytes(1 << 19)
        await exists(bench.work / "d")
        await guest.terminate(30_000)
        yield bytes(1 << 19)

    with pytest.raises(SandboxStoppedError):
        await Files(guest, Identity("app")).unpack("/tmp", pieces())
    assert list((bench.work / "d").iterdir()) == []
