"""Terminals for programs."""

from datetime import timedelta

import pytest

import pinfold
from tests.support.relay import Relay
from tests.support.server import TINY
from tests.support.tmux import settles

FLOOD = "head -c 80000000 /dev/zero | tr '\\0' x"


def read_until(terminal, marker):
    seen, data = bytearray(), b""
    while marker not in seen[-len(data) - len(marker) :]:
        data = terminal.read(timeout=60)
        assert data, seen[-200:]
        seen += data
    return seen


def test_a_program_drives_a_terminal(sandbox):
    terminal = sandbox.terminals.start("read x; stty size; exit $x", shell=True, name="job")
    assert terminal.info.last_output_at is None
    with pytest.raises(pinfold.ConflictError, match="job"):
        sandbox.terminals.start(name="job")
    with pytest.raises(TimeoutError):
        terminal.read(timeout=0.05)
    assert sandbox.terminals.get("job").info.clients == 1
    terminal.resize(50, 10)
    terminal.write("4\r")
    assert b"".join(iter(terminal.read, b"")) == b"4\r\n10 50\r\n"
    assert terminal.wait() == 4
    assert terminal.info.last_output_at
    assert sandbox.terminals.get(terminal.id).screen() == "4\n10 50"
    with pytest.raises(pinfold.NotFoundError, match="job"):
        sandbox.terminals.get("job")


@pytest.mark.anyio
async def test_the_async_client_does_too(sandbox, client):
    box = await pinfold.AsyncSandbox.get(sandbox.name, client=client)
    async with await box.terminals.start(["cat"]) as terminal:
        await terminal.write("é")
        assert await terminal.read(timeout=60) == "é".encode()
    assert terminal.info.command.exit_code == 129


def test_the_client_that_was_active_last_sets_the_size(sandbox):
    first = sandbox.terminals.start(["cat"])
    second = sandbox.terminals.get(first.id)
    first.attach(size=(100, 30))
    second.attach(size=(60, 20))
    assert (first.refresh().size, first.info.clients) == ((60, 20), 2)
    first.write("hello")
    read_until(second, b"hello")
    assert first.refresh().size == (100, 30)
    first.detach()
    settles(lambda: first.refresh().size, (60, 20))


def test_a_link_that_keeps_breaking_loses_and_repeats_nothing(sandbox, server):
    with Relay(server.url) as relay:
        relay.cut_after = 200_000
        client = pinfold.Client(url=relay.url, token=server.token)
        terminal = pinfold.Sandbox.get(sandbox.name, client=client).terminals.start(
            ["seq", "99999"]
        )
        output = b"".join(iter(terminal.read, b""))
    assert relay.cuts > 1
    assert output.split() == [b"%d" % number for number in range(1, 100000)]


def test_a_session_does_not_time_out_under_a_client(client):
    with pinfold.Sandbox.create(client=client, image=TINY, timeout=30, persistent=False) as box:
        box.terminals.start().attach()
        settles(lambda: next(box.sessions()).timeout > timedelta(seconds=100), True)


@pytest.mark.slow
def test_the_screen_outlasts_a_restart_a_stalled_client_and_what_the_spool_keeps(private):
    server, box = private
    top = r"printf '\033[Htop\033[3;20r\033[3H'"
    # What matters lies past the part of the output's start that is kept.
    script = (
        f"read x; head -c 9000000 /dev/zero; {top}; {FLOOD}; printf '\\nend'; >/tmp/end; read x"
    )
    terminal = box.terminals.start(script, shell=True, name="flood")
    server.restart()
    terminal.attach()
    terminal.write("\r")
    settles(lambda: box.files.exists("/tmp/end"), True)
    screen = settles(box.terminals.get("flood").screen, lambda text: text.endswith("end"))
    assert screen.startswith("top\n")
    # The client gets the screen in place of what it fell too far behind to see.
    assert len(read_until(terminal, b"\x1b[3;20r")) < 80_000_000


def test_ctrl_c_skips_the_backlog(sandbox):
    script = "trap 'echo stopped; exit' INT; head -c 20000000 /dev/zero; touch /tmp/sent; read x"
    terminal = sandbox.terminals.start(script, shell=True)
    terminal.attach(size=(80, 24))
    settles(lambda: sandbox.files.exists("/tmp/sent"), True)
    terminal.write("\x03")
    assert len(read_until(terminal, b"stopped")) < 19_000_000


@pytest.mark.slow
def test_output_that_is_too_costly_to_emulate_costs_only_the_screen(sandbox):
    script = "yes 'x\x1b[65535b' | head -c 6000000; touch /tmp/hog; read x; echo fine; read x"
    terminal = sandbox.terminals.start(script, shell=True)
    settles(lambda: sandbox.files.exists("/tmp/hog"), True)
    assert terminal.screen() == ""
    terminal.write("\r")
    settles(lambda: terminal.screen().endswith("fine"), True)
