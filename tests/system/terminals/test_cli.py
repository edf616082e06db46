"""The real `pinfold` command, in a real terminal."""

import signal

import pytest

import pinfold
from tests.support.server import TINY
from tests.support.tmux import PINFOLD, settles

LOUD = r"\033[?1049h\033[?1h\033=\033[?1002h\033[?1006h\033[?25l\033[?7l\033[4h\033[2;9r"
COPY = r"printf '\033]5'; sleep 0.1; printf '2;c;c2VjcmV0\a\033]52;c;?\adone'"


def test_vim_is_right_after_its_client_is_killed_and_another_attaches_at_another_size(
    tmux, sandbox
):
    lines = [f"line {number} żółć 日本語" for number in range(1, 101)]
    sandbox.files.write("/tmp/notes", "\n".join(lines) + "\n")
    first = tmux.pinfold("shell", sandbox.name)
    first.shows("$")
    first.enter("echo beneath-$((6*7)); vim -u NONE -N /tmp/notes")
    first.shows(lines[22])
    first.keys("5G", "A", " typed")
    lines[4] += " typed"
    first.shows(lines[4])
    first.signal_client(signal.SIGKILL)

    second = tmux.pinfold("attach", sandbox.name, size=(100, 35))
    settles(lambda: second.text().splitlines(), [*lines[:34], "-- INSERT --"])
    wanted = {"cursor_x": "24", "cursor_y": "4", "alternate_on": "1", "keypad_cursor_flag": "1"}
    settles(lambda: second.state(" ".join(wanted)), wanted)
    second.keys("Up", "!")
    second.shows(lines[3] + "!")
    second.keys("C-o")
    second.enter(":wq")
    second.shows("beneath-42")
    second.enter("exit 3")
    second.ended(3)
    assert sandbox.files.read_text("/tmp/notes").splitlines()[3] == lines[3] + "!"


def test_job_control_resizing_and_detaching(tmux, sandbox, server):
    window = tmux.pinfold("shell", sandbox.name, "--name", "work")
    window.shows("$")
    window.enter("sed s/in/out/")
    window.enter("in-1")
    window.shows("out-1")
    window.keys("C-z")
    window.shows("Stopped")
    window.enter("fg")
    window.enter("in-2")
    window.shows("out-2")
    window.keys("C-c")
    window.enter("echo status $?")
    window.shows("status 130")
    window("resize-window", "-x", 91, "-y", 31)
    settles(lambda: sandbox.terminals.get("work").info.size, (91, 31))
    window.enter("stty size; tput colors")
    window.shows("31 91")
    window.keys("C-\\")
    assert "Detached" in window.ended(0)
    row = server.cli("attach", sandbox.name, "--list").stdout.splitlines()[1]
    assert row.split()[1:3] == ["work", "91x31"]
    assert row.endswith("(login shell)")


def test_every_line_comes_before_the_exit(tmux, sandbox):
    window = tmux.pinfold("exec", "-it", sandbox.name, "sh", "-c", "seq 100000; exit 9")
    window.ended(9)
    assert window.text("-S", "-").splitlines()[:-1] == [str(n) for n in range(1, 100001)]


@pytest.mark.parametrize("how", ["exit", "key", "SIGTERM", "SIGHUP", "stop"])
def test_the_local_terminal_is_restored(tmux, client, how):
    plain = tmux.open("cat").state()
    with pinfold.Sandbox.create(client=client, image=TINY, persistent=False) as box:
        window = tmux.pinfold("exec", "-t", box.name, "sh", "-c", f"printf '{LOUD}up'; read x")
        window.shows("up")
        assert window.state()["mouse_any_flag"] == "1"
        if how == "stop":
            box.stop()
        elif how.startswith("SIG"):
            window.signal_client(signal.Signals[how])
        else:
            window.keys("Enter" if how == "exit" else "C-\\")
        window.ended({"exit": 0, "key": 0, "SIGTERM": 143, "SIGHUP": 129, "stop": 125}[how])
        assert window.state() == plain
        assert len(list(box.terminals.list())) == (how not in ("exit", "stop"))


@pytest.mark.parametrize("flags", [["-t"], []])
def test_the_clipboard_is_written_only_on_request(tmux, sandbox, flags):
    tmux.pinfold("exec", *flags, sandbox.name, "sh", "-c", COPY).ended(0)
    assert tmux("list-buffers") == ""
    window = tmux.pinfold("exec", *flags, "--clipboard", sandbox.name, "sh", "-c", COPY)
    assert window.ended(0) == "doneended 0, tty restored"
    assert tmux("show-buffer") == "secret"


def test_run_has_a_terminal_of_a_kind_that_the_image_knows(tmux):
    script = "echo $TERM; stty size"
    window = tmux.open(f"TERM=exotic {PINFOLD} run -it --image {TINY} sh -c '{script}'; cat")
    window.shows("xterm-256color\n24 80")


def test_piped_input_ends(server, sandbox):
    done = server.cli("exec", "-t", sandbox.name, "wc", "-c", input="abc")
    assert done.stdout.strip() == "abc3"


def test_a_user_has_a_shell_that_others_do_not_land_in(tmux, sandbox, server):
    server.cli("user", "add", sandbox.name, "coder")
    window = tmux.pinfold("shell", sandbox.name, "-u", "coder", "--name", "work")
    window.shows("$")
    window.enter("echo I am $(id -un)")
    window.shows("I am coder")
    assert "coder" in server.cli("ps", sandbox.name).stdout.splitlines()[1].split()
    assert "no running terminal" in server.cli("attach", sandbox.name, check=False).stderr
    assert "add `-u coder`" in server.cli("attach", sandbox.name, "work", check=False).stderr


@pytest.mark.slow
def test_a_client_rides_out_a_restart(tmux_for, private):
    server, box = private
    window = tmux_for(server).pinfold("shell", box.name, "--name", "kept")
    window.shows("$")
    window.enter("echo one-$((1))")
    window.shows("one-1")
    server.kill()
    server.start()
    window.enter("echo two-$((2))")
    assert window.shows("two-2").count("one-1") == 1
    assert box.terminals.get("kept").screen() == settles(window.text, lambda s: s.endswith("$"))


@pytest.mark.slow
def test_a_server_that_stays_away_leaves_the_local_terminal_restored(tmux_for, private):
    server, box = private
    tmux = tmux_for(server)
    window = tmux.pinfold("exec", "-t", box.name, "sh", "-c", f"printf '{LOUD}up'; read x")
    window.shows("up")
    server.kill()
    window.ended(125)
    assert window.state() == tmux.open("cat").state()
