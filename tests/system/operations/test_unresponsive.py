"""A server that exists but does not answer, and one that is merely slow."""

import contextlib
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import pinfold
from pinfold.model.home import find_server
from tests.support import leftovers
from tests.support.server import PINFOLD, TINY, Server, eventually

HANG_S = 90
"""Only there to fail rather than hang."""
STALL = """
import os, signal, sys, time
def stall(number, frame):
    kind, seconds = open(os.environ["PINFOLD_HOME"] + "/stall").read().split()
    os.unlink(os.environ["PINFOLD_HOME"] + "/stall")
    until = time.monotonic() + float(seconds)
    while time.monotonic() < until:
        time.sleep(float(seconds) if kind == "stuck" else 0.001)
if "serve" in sys.orig_argv:
    signal.signal(signal.SIGUSR2, stall)
"""


@contextlib.contextmanager
def suspended(server):
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(server.pid, signal.SIGCONT)


@pytest.fixture
def stallable(tmp_path):
    """A server whose event loop `stall` can hold up."""
    (tmp_path / "sitecustomize.py").write_text(STALL)
    server = Server()
    server.env["PYTHONPATH"] = str(tmp_path)
    try:
        yield server.start().add_tiny_image()
    finally:
        server.remove()


def stall(server, kind, seconds):
    (server.home / "stall").write_text(f"{kind} {seconds}")
    os.kill(server.pid, signal.SIGUSR2)
    eventually(lambda: not (server.home / "stall").exists())


def said(server, *arguments):
    result = server.cli(*arguments, check=False, timeout=HANG_S, stdin=subprocess.DEVNULL)
    return result.returncode, result.stdout + result.stderr


def test_commands_and_calls_say_that_a_suspended_server_does_not_answer(start_server, monkeypatch):
    server = start_server()
    monkeypatch.setenv("PINFOLD_HOME", str(server.home))
    sandbox = pinfold.Sandbox.create("box", image=TINY)
    commands = ["ls", "doctor", "server status", "server start", "exec box -- true", "backup -"]

    async def list_images():
        await pinfold.AsyncImages.list()

    calls = [
        lambda: sandbox.run(["true"]),
        lambda: sandbox.files.write("large", os.urandom(16 << 20)),
        lambda: anyio.run(list_images),
    ]
    with ThreadPoolExecutor(16) as pool, suspended(server):
        failures = [pool.submit(call) for call in calls]
        as_json = pool.submit(said, server, "server", "status", "--json")
        for code, text in pool.map(lambda line: said(server, *line.split()), commands):
            assert (code != 0, "does not answer" in text) == (True, True), text
            assert "pinfold server restart" in text
        for failure in failures:
            error = failure.exception(HANG_S)
            assert (error.code, "suspended" in error.message) == ("no_answer", True)
        assert json.loads(as_json.result()[1])["answers"] is False

    assert sandbox.run(["echo", "back"]).stdout == b"back\n"
    with suspended(server):
        assert said(server, "server", "restart")[0] == 0
    assert sandbox.run(["echo", "back"]).stdout == b"back\n"
    with suspended(server.connect()):
        assert said(server, "server", "stop", "--sandboxes")[0] == 0
    assert leftovers.processes(server) == []


@pytest.mark.slow
def test_a_stuck_server_is_named_from_afar_and_can_be_stopped(stallable):
    box = stallable.api.create()
    box.write("f", b"saved")
    stall(stallable, "stuck", 120)
    elsewhere = pinfold.Client(url=stallable.url, token=stallable.token)
    with ThreadPoolExecutor() as pool:
        from_afar = pool.submit(pinfold.Images.list, client=elsewhere)
        assert "does not answer" in said(stallable, "ls")[1]
        assert "Check the network" in from_afar.exception(HANG_S).message
    code, text = said(stallable, "server", "stop", "--sandboxes")
    assert (code, "killed" in text, find_server(stallable.home)) == (0, True, None)
    assert leftovers.processes(stallable) == []
    box.api = stallable.start().api
    assert box.resume().read("f") == b"saved"


@pytest.mark.slow
def test_a_server_that_is_busy_for_long_is_waited_for(stallable):
    stall(stallable, "busy", 20)
    assert said(stallable, "ls")[0] == 0


@pytest.mark.slow
def test_slow_calls_on_a_live_server_are_not_cut_off(server):
    client = pinfold.Client(url=server.url, token=server.token)

    async def wait_elsewhere(name):
        sandbox = await pinfold.AsyncSandbox.get(name, client=client)
        return await (await sandbox.start(["sleep", "35"])).wait()

    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox, ThreadPoolExecutor() as pool:
        codes = [
            pool.submit(lambda: sandbox.run(["sleep", "35"]).exit_code),
            pool.submit(sandbox.start(["sleep", "35"]).wait),
            pool.submit(anyio.run, wait_elsewhere, sandbox.name),
        ]
        assert [each.result() for each in codes] == [0, 0, 0]


@pytest.mark.slow
def test_a_command_under_way_outlasts_a_pause_of_either_side(start_server):
    server = start_server()
    box = server.api.create()
    script = "echo first; until [ -e /tmp/go ]; do sleep 0.1; done; echo last"
    argv = [*PINFOLD, "exec", box.name, "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, env=server.env, **pipes) as client:
        assert client.stdout.readline() == b"first\n"
        with suspended(server):
            time.sleep(15)
            with suspended(client):
                time.sleep(20)
        box.write("/tmp/go", b"")
        assert (client.stdout.read(), client.wait()) == (b"last\n", 0)


@pytest.mark.slow
def test_a_command_under_way_gives_up_in_the_end(start_server):
    server = start_server()
    argv = [*PINFOLD, "exec", server.api.create().name, "--", "sh", "-c", "echo first; sleep 200"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, env=server.env, **pipes) as client:
        assert client.stdout.readline() == b"first\n"
        with suspended(server):
            assert b"does not answer" in client.communicate(timeout=HANG_S)[1]
        assert client.returncode == 125
