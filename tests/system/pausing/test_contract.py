"""What pausing promises on every engine, through the SDK."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import pinfold
from tests.support.server import Server, eventually, scaled
from tests.system.pausing.conftest import COUNT, count, counter, printed

SERVE = "mkdir -p /tmp/site && echo hello > /tmp/site/index.html && httpd -f -p 8000 -h /tmp/site"


def is_paused(sandbox):
    return sandbox.refresh().paused


def test_a_command_carries_on_with_its_handle_and_its_output(pausable):
    box = pausable()
    done = box.start(["echo", "earlier"])
    done.wait()
    command = counter(box)
    assert count(command, "one") == 1
    session = box.pause()
    assert (session.status, session.stop_reason.code) == ("stopped", "paused")
    assert box.info.paused
    assert box.pause().id == session.id
    assert command.refresh().exit_code is None
    assert printed(command) == "1 one\n"
    assert is_paused(box), "looking must not resume it"

    assert count(command, "two") == 2
    assert (box.refresh().status, box.info.paused) == ("running", False)
    assert next(box.sessions()).restore.code == "restored"
    assert {each.id for each in box.commands()} == {command.id, done.id}
    box.pause()
    assert box.run(["echo", "new"]).stdout == b"new\n"
    command.close_stdin()
    assert command.result().stdout == b"1 one\n2 two\n"


def test_a_signal_and_a_daemons_output_reach_across_a_pause(pausable):
    box = pausable()
    sleeper = box.start(["sleep", "1000"])
    parent = box.start("mkfifo /tmp/in; (cat /tmp/in) & echo left", shell=True)
    parent.wait()
    box.pause()
    sleeper.kill()
    assert sleeper.wait() == 128 + signal.SIGTERM
    box.run("echo later > /tmp/in", shell=True)
    assert b"".join(each.data for each in parent.output(daemons="follow")) == b"left\nlater\n"


def test_whoever_waits_is_told_of_a_pause_and_can_go_on(pausable):
    box = pausable()
    command = counter(box)
    with command.output() as output:
        command.write_stdin("one\n")
        assert next(output).data == b"1 one\n"
        box.pause()
        with pytest.raises(pinfold.SandboxPausedError, match=command.id):
            next(output)
        assert is_paused(box)
        command.write_stdin("two\n")
        assert next(output).data == b"2 two\n"
        box.pause()
        command.write_stdin("three\n")
        assert next(output).data == b"3 three\n", "a pause that is over is no error"


def test_a_terminal_keeps_its_screen_and_its_client(pausable, name):
    box = pausable()
    terminal = box.terminals.start(COUNT, shell=True, name="main", size=(50, 10))

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += terminal.read(timeout=120)
        return seen

    terminal.write("one\r")
    read_until(b"1 one\r\n")
    box.pause()
    with pytest.raises(pinfold.SandboxPausedError):
        terminal.read(timeout=120)
    terminal.write("two\r")
    assert read_until(b"2 two\r\n") == b"two\r\n2 two\r\n"
    terminal.detach()
    box.pause()
    assert box.terminals.get("main").screen().split() == ["one", "1", "one", "two", "2", "two"]

    copy = box.fork(name(), with_memory=True).terminals.get("main")
    assert (copy.id, copy.info.size) == (terminal.id, (50, 10))
    copy.write("three\r")
    eventually(lambda: copy.screen().split()[-5:] == ["2", "two", "three", "3", "three"])
    box.pause()
    terminal.attach()
    assert b"three" not in read_until(b"2 two")


def test_services_carry_on_and_are_still_restarted(pausable, name):
    box = pausable(ports=[8000])
    box.services.add("once", "echo ran >> /tmp/runs", shell=True, restart="never", wait=False)
    box.services.wait("once")
    box.services.add("web", SERVE, shell=True, port=8000)
    run = box.services.get("web").command_id
    box.pause()
    assert httpx.get(box.url(8000), timeout=120).text == "hello\n"
    fork = box.fork(name(), with_memory=True)
    for each in (box, fork):
        assert each.services.wait_until_ready("web").command_id == run
        assert each.files.read_text("/tmp/runs") == "ran\n"
        each.get_command(run).kill(signal.SIGKILL)
        eventually(lambda each=each: each.services.get("web").restarts == 1)
        assert httpx.get(each.url(8000), timeout=120).text == "hello\n"


def test_it_pauses_at_its_deadline_and_a_visit_resumes_it(pausable):
    box = pausable(ports=[8000])
    box.run(SERVE.replace(" -f", ""), shell=True)
    url = box.url(8000)
    box.update(idle=scaled("1s", microvm="5s"))
    eventually(lambda: is_paused(box), within=120)
    assert box.info.stop_reason.code == "idle"
    box.update(timeout="10m")
    assert httpx.get(url, timeout=120).text == "hello\n"


def test_forks_diverge_while_their_source_runs_on(pausable, name):
    box = pausable()
    command = counter(box)
    assert count(command, "one") == 1
    with command.output() as output:
        assert next(output).data == b"1 one\n"
        of_running = box.fork(name(), with_memory=True)
        command.write_stdin("two\n")
        assert next(output).data == b"2 two\n"
    box.pause()
    of_paused, of_files = box.fork(name(), with_memory=True), box.fork(name())
    assert is_paused(box)
    assert count(of_running.get_command(command.id), "first") == 2
    assert count(of_paused.get_command(command.id), "second") == 3
    assert printed(of_running.get_command(command.id)) == "1 one\n2 first\n"
    assert [*of_files.commands()] == []
    assert of_paused.run(["hostname"]).stdout.decode().strip() == of_paused.name
    of_paused.delete()
    assert count(command, "third") == 3


def test_calls_during_a_copy_lose_and_repeat_nothing(pausable):
    box = pausable()
    command, done = counter(box), threading.Event()

    def feed():
        number = 0
        while not done.is_set():
            command.write_stdin(f"w{(number := number + 1)}\n")
        command.close_stdin()
        return number

    def run():
        number = 0
        while not done.is_set():
            box.run(f"echo {(number := number + 1)} >> /tmp/runs", shell=True, check=True)
        return number

    with ThreadPoolExecutor() as threads:
        result, fed, ran = (threads.submit(each) for each in (command.result, feed, run))
        try:
            for _ in range(3):
                box.snapshot(with_memory=True)
        finally:
            done.set()
    lines = result.result().stdout.decode().splitlines()
    assert lines == [f"{n} w{n}" for n in range(1, fed.result() + 1)]
    assert box.files.read_text("/tmp/runs").split() == [str(n + 1) for n in range(ran.result())]


def test_a_snapshot_with_memory_can_be_started_from_and_rolled_back_to(pausable, name, client):
    box = pausable()
    command = counter(box)
    assert count(command, "one") == 1
    snapshot = box.snapshot(with_memory=True)
    assert 0 < snapshot.info.memory_size <= snapshot.info.size
    assert count(command, "two") == 2

    def start(**options):
        return pinfold.Sandbox.create(name(), snapshot=snapshot, client=client, **options)

    with ThreadPoolExecutor() as threads:
        copies = [threads.submit(start) for _ in range(3)]
    for copy in copies:
        assert count(copy.result().get_command(command.id), "copy") == 2
    assert [*start(pausable=False).commands()] == []
    box.rollback(snapshot)
    box.resume()
    assert count(box.get_command(command.id), "again") == 2
    assert printed(command) == "1 one\n2 again\n"


def test_a_stop_drops_the_memory_and_keeps_the_files(pausable, client):
    box = pausable()
    command = counter(box)
    box.files.write("/tmp/work", "kept")
    box.pause()
    assert pinfold.Snapshot.get(box.info.snapshot_id, client=client).info.memory_size
    box.stop()
    assert not box.info.paused
    assert pinfold.Snapshot.get(box.info.snapshot_id, client=client).info.memory_size is None
    with pytest.raises(pinfold.CommandInterruptedError):
        command.wait()
    assert box.resume().restore is None
    assert box.files.read_text("/tmp/work") == "kept"


def test_a_users_processes_stay_that_users(pausable, client):
    box = pausable()
    box.users.create("ada")
    command = box.as_user("ada").start("read -r _; id -un", shell=True, open_stdin=True)
    box.pause()
    command.write_stdin("go\n")
    assert command.result().stdout == b"ada\n"
    assert box.as_user("ada").run(["id", "-un"]).stdout == b"ada\n"


def test_what_cannot_be_saved_is_refused_with_the_reason(pausable):
    box = pausable(pausable=False)
    for call in (
        box.pause,
        lambda: box.snapshot(with_memory=True),
        lambda: box.fork(with_memory=True),
    ):
        with pytest.raises(pinfold.InvalidRequestError, match="not started as pausable"):
            call()
    box.update(pausable=True)
    box.stop()
    with pytest.raises(pinfold.InvalidRequestError, match="has no processes"):
        box.fork(with_memory=True)
    box.resume()
    box.update(persistent=False)
    with pytest.raises(pinfold.InvalidRequestError, match="not persistent"):
        box.pause()


@pytest.mark.container_only("a microVM's processes can always be saved")
def test_a_process_that_cannot_be_saved_is_named_and_stops_only_at_the_deadline(pausable):
    box = pausable(image=Server.default_image)
    command = counter(box)
    queue = (
        "import ctypes, time; ctypes.CDLL(None).mq_open(b'/q', 66, 384, None); print(flush=True)"
    )
    blocker = box.start(["python3", "-c", f"{queue}; time.sleep(999)"])
    eventually(lambda: printed(blocker))
    with pytest.raises(pinfold.ConflictError, match="python3") as failure:
        box.pause()
    assert failure.value.code == "dump_failed"
    assert count(command, "one") == 1
    box.files.write("/tmp/work", "kept")
    for each in (command, blocker):
        each.kill()
    box.run(["sh", "-c", '"$@" > /tmp/up &', "sh", *blocker.info.argv])
    eventually(lambda: box.files.read_text("/tmp/up"))
    box.update(idle="1s")
    eventually(lambda: box.refresh().status == "stopped", within=120)
    assert not box.info.paused
    assert "could not be paused" in box.info.stop_reason.message
    box.update(timeout="10m")
    assert box.files.read_text("/tmp/work") == "kept"
