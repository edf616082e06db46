"""Vercel's CLI, unedited. The cases that need no terminal are in js/cli.js."""

import contextlib
import os
import subprocess
import termios

import pytest

from tests.support.api import SANDBOXES
from tests.system.vercel.shell import PINNED_AND_NEWEST, assert_passed, js_cases

IN_A_TERMINAL = {"connect": ["connect", "standing"], "sh": ["sh", "--rm"]}


@pytest.fixture(scope="module", params=PINNED_AND_NEWEST)
def js(js_with, request):
    return js_with(request.param)


@pytest.fixture(scope="module")
def report(shell, js):
    shell.clean()
    return shell.report("node", js / "cli.js")


@pytest.mark.parametrize("case", js_cases("cli.js"))
def test_case(report, case):
    assert_passed(report, case)


def test_every_command_was_used(report):
    assert {"create", "config vcpus", "drives delete"} < set(report["surface"])
    assert set(report["surface"]) - set(report["used"]) == {*IN_A_TERMINAL, "login"}


def test_no_host_was_looked_up(report):
    assert report["looked_up"] == set()


def read_until(terminal, text):
    seen = b""
    with contextlib.suppress(OSError):
        while text.encode() not in seen:
            seen += os.read(terminal, 4096)
    assert text.encode() in seen, seen.decode()


@pytest.mark.parametrize("command", IN_A_TERMINAL)
def test_a_shell_opens_in_a_terminal(shell, js, command):
    with shell.inside() as api:
        api.post(f"{SANDBOXES}", {"name": "standing"})
    terminal, its_end = os.openpty()
    termios.tcsetwinsize(terminal, (33, 101))
    argv = [*shell.prefix, js / "node_modules/.bin/sandbox", *IN_A_TERMINAL[command]]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    with subprocess.Popen(argv, env=shell.env, cwd=shell.home, **streams) as cli:
        os.close(its_end)
        try:
            read_until(terminal, "/vercel/")
            os.write(terminal, b"echo $(stty size) $(id -un); exit 5\r")
            read_until(terminal, "33 101 ubuntu")
            assert cli.wait() == 5
        finally:
            cli.kill()
            os.close(terminal)
            shell.clean()


def test_login_is_still_vercels_own(shell, js):
    shell.internet.forget()
    trust = {"NODE_EXTRA_CA_CERTS": str(shell.internet.ca.path)}
    shell.run(js / "node_modules/.bin/sandbox", "login", exits=1, **trust)
    [request] = shell.internet.requests
    assert request["path"] == "/.well-known/openid-configuration"
    assert "authorization" not in request["headers"]
