"""/dev/stdin, /dev/stdout and /dev/stderr open after a change of user, and for nobody else."""

import pytest

from tests.support.server import eventually

ECHO = "head -n 1 /dev/stdin > /dev/stdout; echo err > /dev/stderr"
SETPRIV = ("setpriv", "--reuid", "daemon", "--regid", "daemon", "--clear-groups")


@pytest.fixture(scope="module")
def default(server):
    box = server.api.create(image="default", persistent=False)
    yield box
    box.delete()


@pytest.mark.parametrize(
    "change",
    [("sudo", "-u", "daemon"), ("sudo", "runuser", "-u", "daemon", "--"), ("sudo", *SETPRIV)],
)
def test_pipes_open_as_another_user(default, change):
    command = default.start(*change, "sh", "-ec", ECHO, attachStdin=True)
    default.feed(command, b"in\n", close=True)
    ran = default.finish(command)
    assert (ran.code, ran.stdout, ran.stderr) == (0, "in\n", "err\n")


def test_a_terminal_opens_as_another_user(default):
    script = ": < /dev/stdin; echo out > /dev/stdout; echo err > /dev/stderr"
    ran = default.run("sudo", "-u", "daemon", "sh", "-ec", script, pty={"cols": 80, "rows": 24})
    assert (ran.code, ran.stdout.split()) == (0, ["out", "err"])


def test_sudo_stays_out_of_the_way_where_it_can(default):
    parent = ("sh", "-c", "echo $PPID")
    assert default.run("sudo", "-u", "daemon", *parent).stdout == "1\n"
    assert default.run("sudo", *parent, pty={"cols": 80, "rows": 24}).stdout == "1\r\n"


def test_that_user_cannot_turn_a_pipe_around(default):
    script = "for p in '< /dev/stdout' '< /dev/stderr' '> /dev/stdin'; do sh -c \": $p\"; done"
    ran = default.run("sudo", "-u", "daemon", "sh", "-c", script, attachStdin=True)
    assert ran.stderr.count("Permission denied") == 3


@pytest.mark.parametrize("terminal", [None, {"cols": 80, "rows": 24}])
def test_no_other_user_opens_them(default, terminal):
    script = "echo /proc/$$/fd/1 $(tty | grep /) > /tmp/paths; read line"
    command = default.start("sh", "-c", script, attachStdin=True, pty=terminal)
    paths = eventually(lambda: default.run("cat", "/tmp/paths").stdout).split()
    # Group 0 lets it see the process, as the administrator's own commands do.
    other = ("sudo", "setpriv", "--reuid", "daemon", "--groups", "0")
    assert [default.run(*other, "sh", "-c", f": > {path}").code for path in paths] == [2] * len(
        paths
    )
    default.feed(command, b"\n")
    default.sh("rm /tmp/paths")
