"""A kernel's state lasts as long as it can, and its caller is told when it is gone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from tests.support.server import eventually, scaled

pytestmark = pytest.mark.microvm


def test_a_death_is_told_once_with_its_cause(client):
    with pinfold.Sandbox.create(client=client, memory=scaled("256M", microvm="512M")) as sandbox:
        hog = sandbox.run_code("print('last words'); hog = [b'x' * 2**20 for _ in range(1000)]")
        assert (hog.status, hog.state_lost.code) == ("died", "out_of_memory")
        assert hog.stdout == "last words\n"

        fresh = sandbox.run_code("import os; os.getpid()")
        assert (fresh.state_lost, fresh.execution_count) == (None, 1)
        sandbox.run(["kill", "-SEGV", fresh.text], check=True)
        eventually(lambda: not sandbox.kernels.list())
        after = pinfold.Sandbox.get(sandbox.name, client=client).run_code("1")
        assert (after.text, after.state_lost.message) == (
            "1",
            "The kernel was killed by signal 11.",
        )
        assert sandbox.run_code("1").state_lost.code == "restarted"
        assert sandbox.run_code("1").state_lost is None


def test_an_idle_kernel_lets_the_sandbox_stop_and_the_next_call_says_so(client):
    with pinfold.Sandbox.create(client=client, idle="2s") as sandbox:
        busy = sandbox.start(["sleep", "600"])  # Else it might stop while the kernel starts.
        sandbox.run_code("gone = 1")
        busy.kill()
        eventually(lambda: sandbox.refresh().status == "stopped", within=120)
        sandbox.start(["sleep", "600"])
        done = pinfold.Sandbox.get(sandbox.name, client=client).run_code("gone")
        assert (done.error.name, done.state_lost.code) == ("NameError", "stopped")


def test_a_restart_clears_the_state_unless_it_fails(sandbox):
    with ThreadPoolExecutor() as pool:
        racing = [pool.submit(sandbox.run_code, "import os; os.getpid()") for _ in range(3)]
        assert len({each.result().text for each in racing}) == 1
    sandbox.run_code("file = open('unclosed', 'w'); file.write('flushed')")
    for wrong in ({"python": "nowhere/python"}, {"cwd": "nowhere"}, {"python": "false"}):
        with pytest.raises(pinfold.KernelError, match=r"nowhere|did not start"):
            sandbox.kernels.restart(**wrong)
    assert sandbox.run_code("file.name").text == "'unclosed'"

    assert sandbox.kernels.restart(cwd="/tmp").cwd == "/tmp"
    done = sandbox.run_code("import os; print(os.getcwd()); file")
    assert (done.stdout, done.error.name, done.state_lost) == ("/tmp\n", "NameError", None)
    assert sandbox.files.read_text("unclosed") == "flushed"
    sandbox.kernels.stop()
    assert sandbox.files.list("/dev/shm") == []


def test_code_that_ignores_its_interrupt_is_killed(sandbox):
    code = "import signal, time; signal.signal(2, signal.SIG_IGN); display(1); time.sleep(600)"
    done = sandbox.run_code(code, on_result=lambda _: sandbox.kernels.interrupt())
    assert (done.status, done.state_lost.code) == ("interrupted", "unresponsive")


@pytest.mark.slow
def test_a_killed_keeper_and_a_stop_during_a_call_are_told(sandbox):
    done = sandbox.run_code("import os, time; os.kill(os.getppid(), 9); time.sleep(600)")
    assert (done.status, done.state_lost.code) == ("died", "died")
    with pytest.raises(pinfold.CommandInterruptedError):
        sandbox.run_code(
            "import time; print(); time.sleep(600)", on_stdout=lambda _: sandbox.stop()
        )
    assert sandbox.run_code("1").state_lost.code == "stopped"
    with sandbox.fork() as fork:
        assert fork.run_code("1").state_lost is None


def test_state_and_a_running_call_survive_a_server_restart(online):
    client = pinfold.Client(url=online.url, token=online.token)
    sandbox = pinfold.Sandbox.create(client=client)
    code = "import os, time\nkept = 5\ndisplay(1)\nwhile not os.path.exists('go'): time.sleep(0.01)"

    def restart(_):
        online.restart()
        sandbox.files.write("go", "")

    assert sandbox.run_code(code, on_result=restart).status == "ok"
    done = sandbox.run_code("kept")
    assert (done.text, done.state_lost) == ("5", None)
