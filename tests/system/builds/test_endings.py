"""However a build ends, it says why and leaves nothing behind."""

import asyncio
import os
import shlex
import signal
import time

import pytest

import pinfold
from tests.support import leftovers
from tests.support.builds import START, Project
from tests.support.server import eventually

HANGS = "RUN touch /done\nRUN setsid sleep 600 & echo started-$((6 * 7)); sleep 600"


def until_started(process):
    said = ""
    while "started-42" not in said:
        said += (line := process.stderr.readline())
        assert line, said


def test_a_failure_shows_its_output_and_a_command_that_gives_a_shell_there(project):
    steps = "ARG A='x y'\nWORKDIR /w\nRUN echo half > made; printf 'went wrong'; exit 3"
    process = project.start_cli(steps, "--quiet")
    out, err = process.communicate()
    assert (process.returncode, out) == (1, "")
    assert err.startswith("went wrong\npinfold: Dockerfile, line 5: RUN echo half")
    _, *words = shlex.split(err.splitlines()[-1])
    words.remove("--tty")
    shell = project.server.cli(*words, input="echo $A $PWD $(id -un) $(cat made)")
    assert shell.stdout == "x y /w root half\n"

    def kept():
        found = pinfold.Snapshot.list(client=project.client)
        return [
            each.id
            for each in found
            if project.name in str(each.info.raw) and each.info.status == "created"
        ]

    with pytest.raises(pinfold.BuildError, match=r"went wrong\n.*--from-snapshot") as failure:
        project.build()
    error = failure.value
    assert (error.line, error.exit_code, kept()) == (5, 3, [error.snapshot_id])
    assert len(project.ran) == 1
    project.build("RUN true")
    assert kept() == []


def test_no_process_of_one_run_lives_on_into_the_next(project):
    project.build("RUN setsid sleep 600 > /dev/null 2>&1 &\nRUN ! pidof sleep")
    leftovers.assert_none(project.server)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_client_that_leaves_ends_the_build(project, number):
    with project.start_cli(HANGS) as process:
        until_started(process)
        process.send_signal(number)
    leftovers.assert_none(project.server)
    assert project.name not in [each.name for each in pinfold.Images.list(client=project.client)]
    project.build("RUN touch /done")
    assert project.ran == []


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_a_server_that_ends_leaves_no_step_running(start_server, tmp_path, number):
    project = Project(server := start_server(), tmp_path)
    with project.start_cli(HANGS) as process:
        until_started(process)
        server.stop(number)
        assert process.wait() == 1
    eventually(lambda: not leftovers.processes(server))
    leftovers.assert_none(server.start())
    project.build("RUN touch /done")
    assert project.ran == []


@pytest.mark.anyio
async def test_a_cancelled_call_ends_the_build(project):
    started = asyncio.Event()
    call = pinfold.AsyncImages.build(
        project.directory,
        name=project.name,
        dockerfile_text=START + HANGS,
        progress=lambda event: event.kind == "output" and started.set(),
        client=project.client,
    )
    task = asyncio.create_task(call)
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    leftovers.assert_none(project.server)


def test_the_timeout_ends_the_build(project):
    with pytest.raises(pinfold.InvalidRequestError, match="timeout of 1s"):
        project.build(HANGS, timeout="1s")
    leftovers.assert_none(project.server)


def test_a_timeout_while_the_context_is_sent_is_named_as_such(project):
    with pytest.raises(pinfold.InvalidRequestError, match="timeout of 2s"):
        project.build("COPY . /c", timeout="2s", exclude=lambda _: time.sleep(2))


@pytest.mark.slow
def test_a_project_that_may_only_use_microvms_builds_in_them(server, start_server, tmp_path):
    pinfold.Engines.prepare_microvm(image="tiny", client=Project(server, tmp_path).client)
    only = start_server('[engine]\ndefault = "microvm"\nallowed = ["microvm"]\n')
    project = Project(only, tmp_path).write({"file": "copied\n"})
    project.build(f"{START}COPY file /\nRUN uname -r >> /file\n{START}COPY --from=0 /file /out")
    assert project.sh("cat /out") == "copied\n" + project.sh("uname -r")
    assert os.uname().release not in project.sh("cat /out")
