"""The programs of examples/vercel. Their scripted models are in beside_examples/."""

import contextlib
import json
import select
import shutil
import socket
import struct
import subprocess
import zlib
from urllib.parse import urlsplit

import pytest

from tests.support.api import SANDBOXES
from tests.support.network import Namespace
from tests.support.npm import path_with_node, with_packages
from tests.system.vercel.shell import EXAMPLES, HERE


def installed(project, tmp_path_factory):
    copy = with_packages(project, tmp_path_factory.mktemp("examples") / "copy")
    shutil.copytree(HERE / "beside_examples", copy / "beside")
    return copy


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return installed(EXAMPLES, tmp_path_factory)


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    return installed(EXAMPLES / "openai-agents", tmp_path_factory)


@pytest.fixture
def node(shell):
    shell.internet.forget()
    yield lambda *argv, **options: shell.run("node", *argv, **options).stdout
    assert shell.internet.dns.questions == []


@pytest.mark.slow
def test_a_coder_and_a_reviewer_share_a_sandbox(node, examples):
    assert node("coder-and-reviewer.js", cwd=examples).splitlines() == [
        "coder shares a draft: ok",
        "reviewer checks it: failed",
        "reviewer leaves a note: ok",
        "coder peeks at the check: failed",
        "coder tries sudo: failed",
        "coder follows the note: ok",
        "reviewer checks it again: ok",
    ]


def test_a_tool_loop_passes_files_between_steps_on_a_drive(shell, node, examples):
    steps = [
        ["seq 100 > numbers; touch /tmp/lost"],
        ["wc -l < numbers", "ls /tmp; tail -1 numbers"],
    ]
    argv = "--import=./beside/ai-sdk.js", "tool-loop.js", "scripted", "Count"
    results = json.loads(node(*argv, cwd=examples, SCRIPTS=json.dumps(steps)))
    assert results == [{"exitCode": 0, "output": text} for text in ("", "100\n", "100\n")]
    with shell.inside() as api:
        assert api.everything(f"{SANDBOXES}/drives", "drives") == []


@pytest.mark.slow
def test_an_openai_agent_works_in_a_sandbox(shell, node, agents):
    script = "echo $(id -un) $(awk -F, '{sum += $2} END {print sum}' orders.csv)"
    argv = "--import=./beside/openai-agents.js", "agent.js", "Total the orders"
    assert "vercel-sandbox 12" in node(*argv, cwd=agents, SCRIPT=script)
    with shell.inside() as api:
        assert {each["status"] for each in api.everything(SANDBOXES, "sandboxes")} == {"stopped"}


@pytest.mark.slow
def test_the_rest_of_the_client_that_openai_agents_use(node, agents):
    assert node("beside/v1.js", cwd=agents) == ""


def first_pixel(png):
    """Every PNG filter leaves the first pixel of the first row as it is."""
    data, offset = b"", 8
    while offset < len(png):
        length, kind = struct.unpack_from(">I4s", png, offset)
        data += png[offset + 8 : offset + 8 + length] if kind == b"IDAT" else b""
        offset += length + 12
    return tuple(zlib.decompress(data)[1:4])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_chromium_takes_a_screenshot_of_a_dev_server(start_server, examples, tmp_path):
    # The server must reach apt's mirror. The client reaches nothing but the server.
    server = start_server("[network]", image=False)
    server.cli("setup")
    run_cut_off(server.connect(), "node", examples / "screenshot.js", tmp_path / "page.png")
    png = (tmp_path / "page.png").read_bytes()
    assert struct.unpack_from(">II", png, 16) == (800, 600)
    assert first_pixel(png) == (0, 128, 128)


def run_cut_off(server, *argv):
    """In a namespace with only a loopback, on which the server's port leads to the server."""
    address = urlsplit(server.url)
    env = {"PATH": path_with_node(), **json.loads(server.cli("env", "--json").stdout)}
    with contextlib.closing(Namespace()) as namespace, namespace.socket() as listener:
        listener.bind((address.hostname, address.port))
        listener.listen()
        with subprocess.Popen([*namespace.prefix, *argv], env=env) as program:
            relay(listener, (address.hostname, address.port), lambda: program.poll() is None)
        assert program.returncode == 0


def relay(listener, target, wanted):
    other = {}
    while wanted():
        for ready in select.select([listener, *other], [], [], 0.1)[0]:
            if ready is listener:
                near, far = listener.accept()[0], socket.create_connection(target)
                other |= {near: far, far: near}
            elif ready in other:
                with contextlib.suppress(ConnectionError):
                    if data := ready.recv(1 << 16):
                        other[ready].sendall(data)
                        continue
                other.pop(other[ready]).close()
                other.pop(ready).close()
    for each in other:
        each.close()
