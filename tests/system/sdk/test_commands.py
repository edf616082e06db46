import io
import os
import pickle
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import pinfold

pytestmark = pytest.mark.anyio

NOISE = random.Random(1).randbytes(1_500_000)


async def test_streams_are_separate_and_exact(sandbox):
    result = await sandbox.run(r"printf 'a\n\n\377\0b'; printf é >&2; exit 3", shell=True)
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"a\n\n\xff\0b", "é".encode())
    assert (result.stdout_text, result.stderr_text) == ("a\n\n\ufffd\0b", "é")


async def test_there_is_no_implicit_shell(sandbox):
    assert (await sandbox.run(["echo", "$HOME; *"])).stdout == b"$HOME; *\n"
    with pytest.raises(TypeError, match="shell=True"):
        await sandbox.run("echo hello")
    with pytest.raises(TypeError):
        await sandbox.run(["echo", "hello"], shell=True)


async def test_env_cwd_and_sudo(sandbox):
    result = await sandbox.run(
        "echo $A $PWD $(id -u)", shell=True, env={"A": "1"}, cwd="/etc", sudo=True
    )
    assert result.stdout == b"1 /etc 0\n"


async def test_a_missing_program_is_named(sandbox):
    with pytest.raises(pinfold.ExecutableNotFoundError, match="no-such-program"):
        await sandbox.run(["no-such-program"])


async def test_check_raises_with_the_result_but_not_the_arguments(sandbox):
    with pytest.raises(pinfold.CommandFailedError, match=r"sh exited with 2.*oops") as raised:
        await sandbox.run(["sh", "-c", "echo oops >&2; exit 2", "hunter2"], check=True)
    assert "hunter2" not in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).result == raised.value.result


async def test_a_timeout_keeps_the_output_and_names_the_cause(sandbox):
    result = await sandbox.run("echo so far; sleep 99 & wait", shell=True, timeout=1)
    assert (result.exit_code, result.stdout) == (137, b"so far\n")
    assert result.exit_reason.code == "timeout"


async def test_stdin_from_each_kind_of_source(sandbox):
    for source, expected in [
        (None, b""),
        (b"", b""),
        ("é", "é".encode()),
        (NOISE, NOISE),
        (io.BytesIO(NOISE), NOISE),
        (io.StringIO("text"), b"text"),
        (iter([b"a", b"", "b"]), b"ab"),
    ]:
        assert (await sandbox.run(["cat"], stdin=source)).stdout == expected


async def test_stdin_from_an_async_iterable(client):
    async def source():
        yield b"a"
        yield "b"

    async with await pinfold.AsyncSandbox.create(client=client) as sandbox:
        assert (await sandbox.run(["cat"], stdin=source())).stdout == b"ab"


async def test_a_command_may_leave_its_stdin_unread(sandbox):
    assert (await sandbox.run(["head", "-c3"], stdin=NOISE * 8)).stdout == NOISE[:3]


async def test_an_idle_stdin_does_not_hold_up_the_end(sandbox):
    read_end, write_end = os.pipe()
    with io.FileIO(read_end) as idle, io.FileIO(write_end, "w"):
        assert (await sandbox.run(["echo", "done"], stdin=idle)).stdout == b"done\n"


async def test_a_failing_stdin_is_not_passed_off_as_its_end(sandbox):
    def source():
        yield b"half"
        raise pinfold.NotFoundError("the source broke")

    with pytest.raises(pinfold.NotFoundError, match="the source broke"):
        await sandbox.run("cat && touch /tmp/whole", shell=True, stdin=source())
    assert not await sandbox.files.exists("/tmp/whole")


async def test_output_past_the_cap_kills_the_command(sandbox):
    assert len((await sandbox.run(["head", "-c1024", "/dev/zero"], max_output="1K")).stdout) == 1024
    with pytest.raises(pinfold.OutputLimitError, match="1K") as raised:
        await sandbox.run(["yes"], max_output="1K")
    assert raised.value.stdout == b"y\n" * 512
    assert await (await anext(sandbox.commands())).wait() == 137


async def test_streamed_text_never_splits_a_character(sandbox):
    script = r"printf '\342'; sleep .1; printf '\202'; sleep .1; printf '\254!'"
    async with sandbox.stream(script, shell=True) as output:
        assert "".join([chunk.text async for chunk in output]) == "€!"
    assert output.command.info.exit_code == 0


async def test_leaving_a_stream_early_kills_the_command(sandbox):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with sandbox.stream("echo go; sleep 99", shell=True, stdin=b"") as output:
            assert (await anext(output)).data == b"go\n"
            raise ZeroDivisionError
    assert await output.command.wait() == 137


async def test_a_daemon_outlives_the_command_that_started_it(sandbox):
    await sandbox.run("nohup sleep 600 >/dev/null 2>&1 &", shell=True)
    assert (
        await sandbox.run("until pgrep -x sleep; do :; done", shell=True, timeout=20)
    ).exit_code == 0


async def test_a_detached_command_can_be_fed_and_replayed_from_elsewhere(sdk, client, sandbox):
    command = await sandbox.start(["cat"], open_stdin=True)
    await command.write_stdin("one ")
    elsewhere = await (await sdk.Sandbox.get(sandbox.name, client=client)).get_command(command.id)
    await elsewhere.write_stdin("two ")
    await command.write_stdin("three")
    await elsewhere.close_stdin()
    assert await command.wait() == 0
    assert (await command.result()).stdout == (await elsewhere.result()).stdout == b"one two three"
    with pytest.raises((pinfold.InvalidRequestError, pinfold.NotFoundError)):
        await command.write_stdin("late")


async def test_waiting_and_watching_leave_a_command_running(sandbox):
    command = await sandbox.start("echo up; exec sleep 99", shell=True)
    async with command.output() as output:
        assert (await anext(output)).data == b"up\n"
    assert [chunk.data async for chunk in command.output(follow=False)] == [b"up\n"]
    with pytest.raises(TimeoutError):
        await command.wait(timeout=0.1)
    await command.kill()
    assert await command.wait(timeout="1m") == 128 + signal.SIGTERM
    await command.kill()


async def test_a_terminal_can_be_resized(sandbox):
    command = await sandbox.start(
        "stty size; read _; stty size", shell=True, pty=(100, 30), open_stdin=True
    )
    async with command.output() as output:
        await anext(output)
    await command.resize(cols=50, rows=10)
    await command.write_stdin("\n")
    assert (await command.result()).stdout.split() == [b"30", b"100", b"10", b"50"]


async def test_commands_outlast_their_session(sandbox):
    first = (await sandbox.run(["echo", "first"])).command
    second = await sandbox.start(["sleep", "99"])
    assert [each.id async for each in sandbox.commands()] == [second.id, first.id]
    await sandbox.stop()
    with pytest.raises(pinfold.CommandInterruptedError, match="stopped on request"):
        await second.result()
    await sandbox.run(["true"])
    replayed = await sandbox.get_command(first.id, session_id=first.session_id)
    assert (await replayed.result()).stdout == b"first\n"


async def test_dropped_output_is_reported_and_can_be_passed(sandbox):
    size = 300 << 20
    command = await sandbox.start(["head", f"-c{size}", "/dev/zero"])
    await command.wait()
    output, kept = command.output(), 0
    with pytest.raises(pinfold.OutputDroppedError) as gap:  # noqa: PT012
        async for chunk in output:
            kept += len(chunk.data)
    async for chunk in output:
        kept += len(chunk.data)
    assert kept + gap.value.size == size


async def test_cancelling_run_kills_the_command(client):
    async with await pinfold.AsyncSandbox.create(client=client) as sandbox:

        async def cancel_once_started():
            yield b"line\n"
            await sandbox.run("until [ -e /tmp/started ]; do sleep .01; done", shell=True)
            scope.cancel()

        with anyio.CancelScope() as scope:
            script = "read _; touch /tmp/started; sleep 99"
            await sandbox.run(script, shell=True, stdin=cancel_once_started())
        *_, command = [each async for each in sandbox.commands()]
        assert await command.wait() == 137


async def test_output_survives_a_cancelled_read(client):
    async with await pinfold.AsyncSandbox.create(client=client) as sandbox:
        command = await sandbox.start("echo one; read _; echo two", shell=True, open_stdin=True)
        output = command.output()
        assert (await anext(output)).data == b"one\n"
        with anyio.move_on_after(0.05):
            await anext(output)
        await command.write_stdin("\n")
        assert [chunk.data async for chunk in output] == [b"two\n"]


def test_ctrl_c_interrupts_run_and_kills_the_command(sync_sandbox):
    def interrupt():
        yield b""
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sync_sandbox.run(["sleep", "99"], stdin=interrupt())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert next(sync_sandbox.commands()).wait() == 137


def test_threads_can_share_a_sandbox(sync_sandbox):
    words = [str(number) for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda word: sync_sandbox.run(["cat"], stdin=word), words)
    assert [result.stdout_text for result in results] == words
