import os
import pty
import random
import signal
import subprocess

import pytest

from tests.support.cli import EXECUTABLE, Cli
from tests.support.server import TINY


@pytest.fixture
def tag(cli, unique):
    """Options that mark a throwaway sandbox, which must be gone by the end of the test."""
    yield "--tag", f"test={unique}"
    assert cli.json("ls", "--tag", f"test={unique}") == []


def test_it_behaves_like_the_command_in_a_pipe(cli, tag):
    content = random.Random(4).randbytes(2_000_000)
    done = cli("run", *tag, "--", "sh", "-c", "cat; echo err >&2; exit 42", stdin=content, exits=42)
    assert (done.stdout, done.stderr) == (content, b"err\n")


def test_options_after_the_program_are_the_programs(cli, sandbox):
    assert cli("run", "-e", "A=1", "echo", "--help", "--", "-e").stdout == b"--help -- -e\n"
    assert cli("exec", sandbox, "--cwd", "/", "echo", "--sudo").stdout == b"--sudo\n"


def test_exec_options(cli, sandbox):
    cli.env["COPIED"] = "a b"
    options = "--sudo", "--cwd", "/etc", "--env", "SET=x=y", "--env", "COPIED"
    done = cli("exec", sandbox, *options, "--", "sh", "-c", 'echo "$(id -u) $PWD $SET $COPIED"')
    assert done.stdout == b"0 /etc x=y a b\n"


def test_failures_have_the_codes_of_a_shell(cli, tag):
    assert "no-such-program" in cli.error("run", *tag, "--", "no-such-program", exits=127)
    assert "/etc/passwd" in cli.error("run", *tag, "--", "/etc/passwd", exits=126)
    assert "no-such-image" in cli.error("run", "--image", "no-such-image", "true", exits=125)
    assert "--memory" in cli.error("run", "--memory", "lots", "true", exits=125)
    assert "no-such-box" in cli.error("exec", "no-such-box", "--", "true", exits=125)
    assert "COMMAND" in cli.error("run", exits=125)


def test_the_cause_of_a_kill_is_printed(cli, tag):
    assert "time" in cli.error("run", *tag, "--timeout", "1s", "sleep", "99", exits=137)
    assert "memory" in cli.error("run", *tag, "--memory", "128M", "tail", "/dev/zero", exits=137)


def test_an_idle_stdin_does_not_hold_it_up(cli, tag):
    assert cli.spawn("run", *tag, "true").wait() == 0


def test_no_stdin_leaves_the_input_to_the_caller(cli, sandbox):
    script = f"{EXECUTABLE} exec -n {sandbox} cat; echo then; cat"
    assert subprocess.check_output(script, shell=True, env=cli.env, input=b"mine") == b"then\nmine"


def test_closed_standard_streams(cli, sandbox):
    script = f"{EXECUTABLE} exec {sandbox} sh -c 'cat; echo out; echo err >&2; exit 3' <&- >&- 2>&-"
    assert subprocess.run(script, shell=True, env=cli.env).returncode == 3


def test_a_closed_stdout_ends_it_quietly(cli, tag):
    process = cli.spawn("run", *tag, "yes")
    assert process.stdout.readline() == b"y\n"
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT"])
def test_signals_reach_the_command(cli, tag, name):
    script = f"trap 'echo caught; exit 9' {name}; echo ready; while :; do sleep .05; done"
    process = cli.spawn("run", *tag, "sh", "-c", script)
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert (process.wait(), process.stdout.read()) == (9, b"caught\n")


def test_sigterm_ends_it_even_if_the_command_and_the_reader_are_stuck(cli, tag):
    process = cli.spawn("run", *tag, "sh", "-c", "trap '' TERM; yes")
    process.stdout.readline()
    process.terminate()
    assert process.wait() == 143


def test_the_third_ctrl_c_kills_a_command_that_will_not_stop(cli, sandbox):
    script = "trap 'echo no' INT; echo no; while :; do sleep .05; done"
    process = cli.spawn("exec", sandbox, "sh", "-c", script)
    for _ in range(3):
        assert process.stdout.readline() == b"no\n"
        process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    cli("logs", "--follow", sandbox)
    assert cli.json("ps", sandbox)[0]["exitCode"] == 137


def test_it_is_not_stopped_in_the_background_of_a_terminal(cli, tag):
    controller, terminal = pty.openpty()
    script = f"set -m; {EXECUTABLE} run {' '.join(tag)} sh -c 'sleep .5; exit 5' & wait $!"
    try:
        argv = ["setsid", "--ctty", "--wait", "bash", "-c", script]
        done = subprocess.run(argv, env=cli.env, stdin=terminal, stdout=terminal, stderr=terminal)
    finally:
        os.close(controller)
        os.close(terminal)
    assert done.returncode == 5


@pytest.mark.slow
def test_the_sandbox_outlasts_the_default_timeout_while_attached(start_server):
    server = start_server('[defaults]\ntimeout = "3s"')
    done = Cli(server.env)("run", "--image", TINY, "sh", "-c", "sleep 7; echo alive")
    assert done.stdout == b"alive\n"


def test_the_local_server_is_started_when_needed(start_server):
    server = start_server()
    server.stop()
    assert Cli(server.env)("run", "--image", TINY, "echo", "up").stdout == b"up\n"
