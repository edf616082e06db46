"""Output and those who follow it take a bounded part of the server's disk and memory."""

import contextlib
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import pinfold
from tests.support.api import refusal
from tests.support.server import eventually
from tests.system.output.conftest import output_on_disk, sandbox_on, zeroes

MIB = 1 << 20


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096


def unsent_bytes(server):
    """What the kernel holds for the server's clients."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    port = f":{urlsplit(server.url).port:04X}"
    return sum(int(row[4].split(":")[0], 16) for row in rows if row[1].endswith(port))


def df_row(cli, sandbox):
    return next(each for each in cli.json("df")["items"] if each["name"] == sandbox.name)


def test_output_stays_within_the_sandboxs_disk_and_shows_in_df(server, cli_of):
    cli = cli_of(server)
    with sandbox_on(server, disk="64M", persistent=True) as sandbox:
        early = sandbox.run(["echo", "early"]).command
        script = f"{zeroes(12)}; mktemp -p . done.XXXXXX; sleep 300"
        for _ in range(20):
            sandbox.start(script, shell=True)
        sandbox.terminals.start(script, shell=True)
        eventually(lambda: sandbox.run("ls | wc -l", shell=True).stdout == b"21\n", within=120)
        assert 16 * MIB < output_on_disk(server, sandbox) <= 64 * MIB
        row = df_row(cli, sandbox)
        assert 16 * MIB < row["outputBytes"] <= row["sizeBytes"] <= row["limitBytes"]
        assert sandbox.get_command(early.id).result().stdout == b"early\n"

        sandbox.stop()
        assert (kept := output_on_disk(server, sandbox)) <= 64 * MIB
        row = df_row(cli, sandbox)
        assert (row["kind"], row["sizeBytes"]) == ("output", pytest.approx(kept, abs=MIB))


@pytest.mark.container_only("a microVM's disk has a filesystem's overhead")
def test_output_gives_way_to_files(server):
    with sandbox_on(server, disk="64M") as sandbox:
        for _ in range(3):
            sandbox.run(zeroes(14), shell=True)
        assert output_on_disk(server, sandbox) > 40 * MIB
        sandbox.run(f"head -c {50 * MIB} /dev/urandom >file; sync", shell=True, check=True)
        eventually(lambda: output_on_disk(server, sandbox) <= 14 * MIB, within=90)
        assert len(sandbox.run(["cat", "file"]).stdout) == 50 * MIB


def test_readers_that_fill_the_room_lose_nothing_and_hold_up_no_other_command(server):
    with sandbox_on(server, disk="16M") as sandbox, contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(sandbox.stream(zeroes(20), shell=True)) for _ in range(4)]
        eventually(lambda: output_on_disk(server, sandbox) > 11 * MIB)
        assert len(sandbox.run(zeroes(10), shell=True).stdout) == 10 * MIB
        detached = sandbox.start("for i in 1 2 3; do seq 10000; sleep .2; done", shell=True)
        detached.wait()
        assert len(detached.result().stdout.split()) == 30_000
        assert output_on_disk(server, sandbox) <= 16 * MIB
        for output in stalled:
            assert sum(len(chunk.data) for chunk in output) == 20 * MIB


@pytest.mark.container_only("a microVM's disk has a filesystem's overhead")
def test_files_that_take_a_stalled_readers_room_hold_up_no_other_command(server):
    with sandbox_on(server, disk="64M") as sandbox, contextlib.ExitStack() as stack:
        stack.enter_context(sandbox.stream(zeroes(100), shell=True))
        eventually(lambda: output_on_disk(server, sandbox) > 30 * MIB)
        old = sandbox.run(zeroes(9), shell=True).command
        sandbox.run(f"head -c {50 * MIB} /dev/urandom >file; sync", shell=True, check=True)
        # The earlier output goes once the server has seen the file.
        eventually(lambda: not any(server.home.glob(f"output/*/{old.id}/[0-9]*")), within=90)
        assert len(sandbox.run(zeroes(8), shell=True).stdout) == 8 * MIB


def test_a_user_cannot_push_out_the_output_of_another(server):
    with sandbox_on(server, disk="16M") as sandbox:
        mine = sandbox.run(zeroes(2), shell=True).command
        sandbox.users.create("hog")
        for _ in range(3):
            sandbox.as_user("hog").start(zeroes(10), shell=True).wait()
        assert len(sandbox.get_command(mine.id).result().stdout) == 2 * MIB


@pytest.mark.slow
def test_a_terminal_keeps_its_screen_in_little_room(server):
    script = r"printf '\033[2;24r\033[Htop\033[2H'; seq 2000000; echo end; sleep 99"
    with sandbox_on(server, disk="16M") as sandbox:
        terminal = sandbox.terminals.start(script, shell=True)
        eventually(lambda: output_on_disk(server, sandbox) > 4 * MIB)
        eventually(lambda: "end" in terminal.screen(), within=120)
        assert terminal.screen().startswith("top\n")


@contextlib.contextmanager
def never_reading(server, paths):
    """Gives the status of each request."""
    address = urlsplit(server.url)
    with contextlib.ExitStack() as stack:
        statuses = []
        for path in paths:
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect((address.hostname, address.port))
            head = f"GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.token}\r\n\r\n"
            client.sendall(head.encode())
            statuses.append(int(client.recv(12).split()[1]))
        yield statuses


def test_followers_that_never_read_are_bounded(start_server):
    server = start_server()
    box, neighbour = server.api.create(), server.api.create()
    command = box.start("sh", "-c", f"{zeroes(30)}; : >done; sleep 99")
    eventually(lambda: box.sh("ls"))
    before = resident_bytes(server.pid)
    with never_reading(server, [f"{command}/logs"] * 150) as statuses:
        assert statuses == [200] * 64 + [429] * 86
        error = refusal(box.api.get, command, wait=True)
        assert (error.code, error.message[:18]) == ("too_many_followers", "The command has 64")
        assert (box.sh("echo ok"), neighbour.sh("echo ok")) == ("ok\n", "ok\n")
        assert resident_bytes(server.pid) - before < 40 * MIB
        assert unsent_bytes(server) < 64 * MIB // 2
    eventually(
        lambda: box.api.http.get(f"{command}/logs?follow=false&cursor={29 * MIB}").is_success
    )


def test_a_sandbox_has_a_limit_on_followers_and_a_refused_command_never_starts(server, create):
    box, neighbour = create(), create()
    paths = [f"{box.start('sleep', '99')}/logs" for _ in range(6)] * 64
    with never_reading(server, paths) as statuses:
        assert set(statuses) == {200}
        assert refusal(box.run, "true").message.startswith("The sandbox has 384")
        assert len(box.api.get(f"{box.session_path}/cmd")["commands"]) == 6
        client = pinfold.Client(url=server.url, token=server.token, retry_for=0)
        terminal = pinfold.Sandbox.get(box.name, client=client).terminals.start(["cat"])
        with pytest.raises(pinfold.CapacityError, match="384"):
            terminal.attach()
        assert neighbour.sh("echo ok") == "ok\n"


def test_sandboxes_that_fill_the_server_leave_others_a_few_followers():
    from pinfold.control.commands import followers as limits

    followers = limits.Followers()
    releases = [followers.admit(f"hog{n % 8}", None, None) for n in range(limits.MAX_IN_ALL)]
    for _ in range(limits.ALWAYS_OF_SANDBOX):
        followers.admit("modest", None, None)
    for sandbox in ("hog0", "modest"):
        with pytest.raises(pinfold.CapacityError, match="The server has"):
            followers.admit(sandbox, None, None)
    for release in releases * 2:
        release()
    for _ in range(limits.MAX_OF_USER):
        followers.admit("hog0", None, "user")
    with pytest.raises(pinfold.CapacityError, match="The user has"):
        followers.admit("hog0", None, "user")
    followers.admit("hog0", None, None)
