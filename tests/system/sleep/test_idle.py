"""A sandbox with an idle time runs for as long as it is used, and no longer.

Each use begins under a long timeout, and the idle time is set afterwards, so that a slow machine
cannot let it pass in between.
"""

import contextlib
import socket
from datetime import UTC, datetime, timedelta

import httpx
import pytest

import pinfold
from tests.support.api import refusal
from tests.support.clock import DAY, clocked_server
from tests.support.server import eventually
from tests.system.output.conftest import sandbox_on
from tests.system.sdk.peers import tcp_server

UNTIL_TOLD = "until [ -e go ]; do sleep .1; done"


def fell_asleep(sandbox):
    eventually(lambda: sandbox.refresh().status == "stopped")
    return sandbox.info.stop_reason.code == "idle"


def outlives(sandbox, seconds):
    """Wait until its session has been extended by that much, which fails if it stops first."""
    began = next(sandbox.sessions())

    def is_extended():
        session = next(sandbox.sessions())
        assert (session.id, session.status) == (began.id, "running"), session.stop_reason
        return session.timeout - began.timeout > timedelta(seconds=seconds)

    eventually(is_extended)


@contextlib.contextmanager
def a_command(sandbox, server):
    command = sandbox.start(["sleep", "999"])
    yield
    command.kill()


@contextlib.contextmanager
def a_users_command(sandbox, server):
    sandbox.users.create("coder")
    client = pinfold.Client(url=server.url, token=server.mint(sandbox=sandbox.name, user="coder"))
    with a_command(pinfold.Sandbox.get(sandbox.name, client=client), server):
        yield


@contextlib.contextmanager
def an_attached_terminal(sandbox, server):
    terminal = sandbox.terminals.start(["cat"])
    terminal.attach()
    yield
    terminal.detach()


@contextlib.contextmanager
def a_download(sandbox, server):
    sandbox.run(["truncate", "-s", "1G", "large"], check=True)
    path = f"/v2/sandboxes/sessions/{sandbox.info.session_id}/fs/read"
    with server.api.http.stream("POST", path, json={"path": "large"}) as response:
        assert response.status_code == 200
        yield


@contextlib.contextmanager
def a_forwarded_port(sandbox, server):
    sandbox.run(tcp_server(7000, "cat"), shell=True, check=True)
    with sandbox.forward_port(7000) as address, socket.create_connection(address) as connection:
        connection.sendall(b"a")
        assert connection.recv(1) == b"a"
        yield


@contextlib.contextmanager
def a_visit(sandbox, server):
    sandbox.files.write("answer", r"printf 'HTTP/1.1 200 OK\r\n\r\n'; exec sleep 999")
    sandbox.run(tcp_server(3000, "sh answer"), shell=True, check=True)
    with httpx.stream("GET", sandbox.url(3000), trust_env=False, timeout=60) as response:
        assert response.status_code == 200
        yield


USES = a_command, a_users_command, an_attached_terminal, a_download, a_forwarded_port, a_visit


def test_each_use_keeps_it_awake_until_it_ends(server):
    with contextlib.ExitStack() as created:
        sandboxes = [created.enter_context(sandbox_on(server, ports=[3000])) for _ in USES]
        with contextlib.ExitStack() as uses:
            for use, sandbox in zip(USES, sandboxes, strict=True):
                uses.enter_context(use(sandbox, server))
                sandbox.update(idle=1)
            outlives(sandboxes[-1], 2)
            assert [each.refresh().status for each in sandboxes] == ["running"] * len(USES)
        assert all(map(fell_asleep, sandboxes))


def test_a_short_use_starts_the_idle_time_afresh(server):
    with sandbox_on(server, idle="8s") as sandbox:
        for use in (lambda: sandbox.run(["true"]), lambda: sandbox.files.exists("a")):
            before = datetime.now(UTC)
            use()
            eventually(lambda: sandbox.refresh().expires_at >= before + timedelta(seconds=8))  # noqa: B023


def test_daemons_prompts_and_onlookers_do_not_keep_it_awake(server):
    with sandbox_on(server) as sandbox:
        sandbox.run("while sleep .1; do echo .; done >log 2>&1 &", shell=True)
        sandbox.terminals.start(["sh"])
        sandbox.files.write("note", "kept")
        client = pinfold.Client(url=server.url, token=server.mint(readOnly=True))
        onlooker = pinfold.Sandbox.get(sandbox.name, client=client)
        sandbox.update(idle=1)

        def has_stopped():
            with contextlib.suppress(pinfold.PinfoldError):
                onlooker.files.exists("note")
            return sandbox.refresh().status == "stopped"

        eventually(has_stopped)
        assert sandbox.info.stop_reason == pinfold.Reason(
            code="idle", message="It was idle for 1s."
        )
        assert next(sandbox.sessions()).raw["stopReason"] == "timeout"
        sandbox.update(timeout="1h")
        assert sandbox.files.read_text("note") == "kept"


def test_idle_and_timeout_replace_each_other_and_a_fork_inherits_either(server, create):
    def lifetime(box):
        return box.refresh().sandbox.get("idle"), box.sandbox["timeout"]

    box = create(idle=600_000)
    assert lifetime(box) == (600_000, 600_000)
    assert box.session["timeout"] == 600_000
    for options, expected in (({}, (600_000, 600_000)), ({"timeout": 90_000}, (None, 90_000))):
        fork = box.fork(**options)
        assert lifetime(fork) == expected
        fork.delete()
    server.api.patch(box.path, {"timeout": 3_600_000})
    assert lifetime(box) == (None, 3_600_000)
    assert box.session["timeout"] >= 3_600_000
    assert "not both" in refusal(create, idle=60_000, timeout=90_000).message
    assert "limits.timeout" in refusal(create, idle=2 * DAY).message
    assert "idle" in refusal(create, idle=0).message


def test_the_command_line_sets_it(server):
    server.cli("create", "napper", "--image", "tiny", "--idle", "10m")
    assert server.api.delete("/v2/sandboxes/napper")["sandbox"]["idle"] == 600_000


def test_a_terminals_need_shows_in_the_deadline_at_once(server):
    with sandbox_on(server, timeout="1h") as sandbox:
        sandbox.terminals.start(["cat"], keep_alive="2h")
        eventually(lambda: next(sandbox.sessions()).timeout > timedelta(hours=2))


@pytest.mark.slow
def test_a_detached_terminal_keeps_it_awake_while_it_prints(server):
    with sandbox_on(server) as sandbox:
        sandbox.terminals.start("until [ -e go ]; do echo .; sleep .1; done; cat", shell=True)
        sandbox.update(idle=3)
        outlives(sandbox, 5)
        sandbox.files.write("go", "")
        assert fell_asleep(sandbox)


@pytest.mark.slow
def test_the_longest_session_holds(start_server):
    sandbox = sandbox_on(start_server('[limits]\ntimeout = "8s"'), idle=4)
    with pytest.raises(pinfold.CommandInterruptedError, match="reached its timeout of 8s"):
        sandbox.run(["sleep", "999"])


def test_neither_a_restart_nor_a_step_of_the_clock_stops_a_busy_sandbox(tmp_path):
    with clocked_server(tmp_path) as server:
        busy, visited = sandbox_on(server), sandbox_on(server, idle="1h")
        busy.start(UNTIL_TOLD, shell=True)
        busy.update(idle=1)
        for step in (2 * DAY, -3 * DAY):
            server.step_clock(step)
            outlives(busy, 1)
        server.kill()
        # Both deadlines pass while no server runs. A changed boot id hides that the clock stepped.
        clock = server.home / "clock.json"
        clock.write_text(clock.read_text().replace('"boot_id":"', '"boot_id":"other'))
        server.step_clock(DAY // 12)
        server.start()
        outlives(busy, 1)
        assert visited.refresh().status == "running"
        busy.files.write("go", "")
        assert fell_asleep(busy)
