"""Commands behave as they do in a local shell."""

import base64
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.model.protocol import frames
from tests.support.api import refusal, text_of
from tests.support.server import eventually


def processes(box):
    return box.sh("ps -o comm").split()


def test_a_character_split_between_writes_arrives_whole(box):
    assert box.sh(r"printf '\342'; sleep .2; printf '\202\254'") == "€"


def test_blank_lines_nul_and_a_missing_newline_are_kept(box):
    assert box.sh(r"printf 'a\n\nb\0c'") == "a\n\nb\0c"


def test_bytes_that_are_not_text_become_replacement_characters_in_text(box):
    assert box.sh(r"printf 'a\377b\342'") == "a\ufffdb\ufffd"


def test_frames_carry_exact_bytes(box):
    body = {"command": "printf", "args": [r"\377\0\342"], "wait": True, "logs": True}
    content = box.api.request(
        "POST", f"{box.session_path}/cmd", body, headers={"Accept": frames.CONTENT_TYPE}
    ).content
    found = []
    while content:
        kind, _, length = frames.HEADER.unpack_from(content)
        found.append((kind, content[frames.HEADER.size :][:length]))
        content = content[frames.HEADER.size + length :]
    assert [kind for kind, _ in found] == [0, 1, 0]
    assert found[1][1] == b"\xff\0\xe2"


def test_a_terminal_delivers_every_line_before_the_exit(box):
    ran = box.run("seq", "100000", pty={"cols": 80, "rows": 24})
    assert (ran.stdout, ran.code) == ("".join(f"{n}\r\n" for n in range(1, 100001)), 0)


def test_a_terminal_can_be_resized(box):
    script = "read line; stty size"
    command = box.start("sh", "-c", script, pty={"cols": 80, "rows": 24}, attachStdin=True)
    resize = command.replace(box.session_path, box.extras_path) + "/resize"
    box.api.post(resize, {"cols": 132, "rows": 50})
    box.feed(command, b"\n")
    assert "50 132" in box.finish(command).stdout


def test_a_background_child_does_not_hold_the_command(box):
    assert box.sh("sleep 600 & echo ok") == "ok\n"
    eventually(lambda: "sleep" in processes(box))


def test_a_daemon_outlives_its_command_and_that_commands_timeout(create):
    box = create(image="default")
    box.sh("nohup sleep 600 &", timeout=1000)
    assert box.sh("sleep 1.2; pgrep -xfc 'sleep 600'") == "1\n"


def test_stdin_is_empty_unless_attached(box):
    ran = box.run("cat")
    assert (ran.code, ran.stdout) == (0, "")


def test_a_missing_program_is_an_error_that_names_it(box):
    error = refusal(box.run, "no-such-program")
    assert (error.status, error.code) == (400, "executable_not_found")
    assert "no-such-program" in error.message
    assert box.api.get(f"{box.session_path}/cmd")["commands"] == []


def test_a_missing_directory_is_not_blamed_on_the_program(box):
    error = refusal(box.run, "true", cwd="nowhere")
    assert (error.code, error.message[:4]) == ("bad_request", "cwd:")


@pytest.mark.parametrize("background", ["sleep 99 &", "(setsid sleep 99 &); sleep 99 &"])
def test_a_timeout_kills_everything_and_keeps_the_output(box, background):
    ran = box.run("sh", "-c", f"echo so far; {background} wait", timeout=1000)
    assert (ran.code, ran.stdout, ran.reason) == (137, "so far\n", "timeout")
    assert "sleep" not in processes(box)


def test_the_stream_has_the_shape_that_vercels_clients_need(box):
    body = {"command": "sh", "args": ["-c", "echo é; echo no >&2; exit 3"], "wait": True}
    response = box.api.request("POST", f"{box.session_path}/cmd", {**body, "logs": True})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.content.isascii()
    first, *output, last = map(json.loads, response.content.splitlines())
    assert (first["command"]["exitCode"], last["command"]["exitCode"]) == (None, 3)
    assert (text_of(output, "stdout"), text_of(output, "stderr")) == ("é\n", "no\n")
    assert [[*record] for record in box.records("echo", "hi", logs=False)] == [["command"]] * 2


def test_arguments_reach_the_program_untouched(box):
    words = ["a b", "$HOME", "'\"", "*", "", "\n", "é"]
    assert box.run("printf", "[%s]", *words).stdout == "".join(f"[{word}]" for word in words)


def test_the_environment_is_the_images_then_the_sandboxes_then_the_commands(create):
    box = create(env={"A": "sandbox", "B": "sandbox"})
    assert box.sh("echo $A $B $HOME", env={"B": "command"}) == "sandbox command /home/app\n"
    names = {line.split("=")[0] for line in box.run("env").stdout.splitlines()}
    own = {name for name in names if not re.search("CERT|_CA|SSL|^PIP|^UV|^NPM", name)}
    # These come with a company CA, which the machine may have.
    own -= {"PYTHONPATH", "PLAYWRIGHT_FIREFOX_POLICIES_JSON"}
    assert own == {"A", "B", "HOME", "LOGNAME", "PATH", "USER"}


def test_cwd_may_be_relative(box):
    box.sh("mkdir sub")
    assert (box.sh("pwd", cwd="sub"), box.sh("pwd", cwd="/tmp")) == ("/home/app/sub\n", "/tmp\n")


def test_sudo_needs_no_sudo_in_the_image(box):
    assert (
        box.sh("echo $(id -u) $USER $SUDO_USER $X", sudo=True, env={"X": "1"}) == "0 root app 1\n"
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, 64])
def test_death_by_signal_gives_128_plus_its_number(box, number):
    command = box.start("sleep", "99")
    box.api.post(f"{command}/kill", {"signal": number})
    assert box.finish(command).code == 128 + number


def test_a_finished_commands_daemons_can_be_killed(box):
    command = box.start("sh", "-c", "sleep 99 &")
    box.finish(command)
    box.api.post(f"{command}/kill", {"signal": 9, "scope": "all"})
    assert "sleep" not in processes(box)


def test_every_reader_gets_the_same_replay_before_and_after_the_exit(box):
    command = box.start("sh", "-c", "seq 3000; head -n 1 >&2; seq 3000", attachStdin=True)
    with ThreadPoolExecutor() as pool:
        early = [pool.submit(box.finish, command) for _ in range(3)]
        box.feed(command, b"middle\n")
        readers = [each.result() for each in early] + [box.finish(command)]
    box.stop()
    readers.append(box.finish(command))
    lines = "".join(f"{n}\n" for n in range(1, 3001))
    assert {(each.stdout, each.stderr) for each in readers} == {(2 * lines, "middle\n")}


def test_leaving_does_not_kill_a_waited_command(box):
    body = {"command": "cat", "attachStdin": True, "wait": True, "logs": True}
    with box.api.http.stream("POST", f"{box.session_path}/cmd", json=body) as response:
        started = json.loads(next(response.iter_lines()))["command"]
    command = f"{box.session_path}/cmd/{started['id']}"
    box.feed(command, b"still here", close=True)
    assert box.finish(command).stdout == "still here"


def test_stdin_skips_what_it_already_has(box):
    command = box.start("cat", attachStdin=True)
    assert box.feed(command, b"abc", offset=0)["bytesWritten"] == 3
    assert box.feed(command, b"bcde", offset=1)["bytesWritten"] == 5
    assert box.feed(command, b"a", offset=0)["bytesWritten"] == 5
    assert box.api.post(f"{command}/stdin", {})["bytesWritten"] == 5
    assert refusal(box.feed, command, b"z", offset=9).message.startswith("offset:")
    box.feed(command, close=True)
    assert box.finish(command).stdout == "abcde"
    assert refusal(box.feed, command, b"late").code == "command_stdin_unavailable"


def test_stdin_takes_raw_bytes_up_to_a_limit(box):
    command = box.start("wc", "-c", attachStdin=True)
    path = command.replace(box.session_path, box.extras_path) + "/stdin"

    def feed(content, **query):
        return box.api.post(path, content=content, params=query)["bytesWritten"]

    assert feed(b"\xff" * (1 << 20)) == 1 << 20
    assert refusal(feed, bytes((1 << 20) + 1)).status == 413
    assert refusal(feed, b"z", offset=-1).message.startswith("offset:")
    assert feed(b"\xffab", offset=(1 << 20) - 1, close=True) == (1 << 20) + 2
    assert int(box.finish(command).stdout) == (1 << 20) + 2


def test_stdin_that_was_not_attached_is_unavailable(box):
    assert refusal(box.feed, box.start("sleep", "99"), b"x").code == "command_stdin_unavailable"


@pytest.mark.slow
def test_a_full_stdin_answers_504_with_its_progress(box):
    command, chunk = box.start("sleep", "99", attachStdin=True), bytes(512 << 10)
    box.feed(command, chunk)
    error = refusal(box.api.post, f"{command}/stdin", {"data": base64.b64encode(chunk).decode()})
    assert error.status == 504
    assert len(chunk) <= error.error["bytesWritten"] < 2 * len(chunk)


def test_commands_are_listed_newest_first(box):
    box.run("true")
    box.start("sleep", "99")
    listed = box.api.get(f"{box.session_path}/cmd")["commands"]
    assert [(each["name"], each["exitCode"]) for each in listed] == [("sleep", None), ("true", 0)]


def test_stopping_the_session_ends_its_commands_and_says_why(box):
    command = box.start("sh", "-c", "echo begun; sleep 99")
    eventually(lambda: box.logs(command, follow=False))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(box.finish, command)
        box.stop()
        ran = waiting.result()
    assert (ran.stdout, ran.reason) == ("begun\n", "session_ended")
    assert ran.code in (137, 143)
    assert (error := refusal(box.run, "true")).status == 410
    assert error.code == "sandbox_stopped"


def test_many_commands_at_once_keep_their_own_output(box):
    with ThreadPoolExecutor(20) as pool:
        outputs = list(pool.map(lambda n: box.sh(f"seq {n} 5000"), range(60)))
    assert outputs == ["".join(f"{i}\n" for i in range(n, 5001)) for n in range(60)]


def test_running_commands_are_limited(box):
    commands = [box.start("sleep", "99") for _ in range(256)]
    assert refusal(box.run, "true").status == 429
    box.api.post(f"{commands[0]}/kill", {"signal": 9})
    box.finish(commands[0])
    assert eventually(
        lambda: box.api.http.post(f"{box.session_path}/cmd", json={"command": "true"}).is_success
    )
