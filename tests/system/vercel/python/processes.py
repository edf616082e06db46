"""Processes, terminals, files and users. `v` is the async or the sync package."""

import os
import signal
import subprocess
import time

from flavours import case, close, do, every, raising, send, sh, shown, using


async def run_processes(v, runner):
    script = 'echo "$PWD $A"; cat; echo é >&2; exit 3'
    options = {"cwd": "/tmp", "env": {"A": "a"}, "input": "in", "capture_output": True}
    done = await do(runner.run_process("sh", ["-c", script], **options))
    assert shown(done, "stdout stderr returncode") == ["/tmp a\nin", "é\n", 3], done
    assert await sh(runner, "id -un", sudo=True) == "root"
    assert (await do(runner.run_process("sleep", ["600"], kill_after=0.2))).returncode == 137

    cat = await do(runner.create_process("cat", stdin=subprocess.PIPE))
    assert hasattr(cat.stdin, "send") or cat.stdin.writable()
    await send(cat.stdin, b"one\ntwo")
    assert await do(cat.stdout.readline()) == "one\n"
    await close(cat.stdin)
    assert (await do(cat.stdout.read()), await do(cat.wait())) == ("two", 0)
    await close(cat.stdout)
    assert cat.stdout.closed
    count = await do(runner.create_process("wc", ["-c"], stdin=subprocess.PIPE))
    assert await do(count.communicate(b"x" * 1_500_000)) == ("1500000\n", "")

    for end, status in (
        (lambda process: process.terminate(), 143),
        (lambda process: process.kill(), 137),
        (lambda process: process.send_signal(signal.SIGHUP), 129),
    ):
        sleeper = await do(runner.create_process("sh", ["-c", "echo up; exec sleep 600"]))
        await do(sleeper.stdout.readline())
        await do(end(sleeper))
        assert await do(sleeper.wait()) == status, (sleeper.returncode, status)


async def handle_files(v, fs):
    content = os.urandom(300_000)
    await do(fs.mkdir("top/deep"))
    await do(fs.write_bytes("top/a b", content, mode=0o600))
    await do(fs.write_text("é", "text", cwd="top"))
    async with using(fs.batch(cwd="top/deep")) as batch:
        batch.write_bytes("bytes", b"\0")
        batch.write_text("line\nbreak", "batched")
    await do(fs.rename("top/a b", "top/moved"))
    assert await do(fs.read_bytes("top/moved")) == content
    assert await do(fs.read_text("top/é")) == "text"
    listed = await do(fs.listdir("top/deep"))
    assert sorted(entry.path for entry in listed) == ["bytes", "line\nbreak"], listed
    assert [await do(ask("top")) for ask in (fs.exists, fs.is_dir, fs.is_file)] == [1, 1, 0]
    await do(fs.remove("top", recursive=True))
    with raising(v.SandboxPathNotFoundError):
        await do(fs.read_bytes("top/moved"))
    with raising(v.SandboxPathNotFoundError):
        await do(fs.mkdir("top/deep", recursive=False))


@case
async def a_sandbox_and_its_session_run_processes(v):
    async with using(v.create_sandbox()) as box:
        for runner in (box, box.current_session):
            await run_processes(v, runner)
            started = await do(runner.create_process("echo", ["hi"], cwd="/tmp"))
            found = await do(runner.get_process(started.id, wait=True))
            details = [found.name, *found.args, *shown(found, "cwd returncode session_id")]
            assert details == ["echo", "hi", "/tmp", 0, box.current_session_id]
            assert abs(found.started_at / 1000 - time.time()) < 600
            assert await every(started.stdout) == ["hi\n"]
            assert (await do(started.refresh())).status == v.ProcessStatus.EXITED
            assert (await do(runner.query_processes()))[0].id == started.id
        with raising(v.SandboxApiError, "executable_not_found"):
            await do(box.run_process("no-such-program"))


@case
async def files_are_written_listed_and_streamed(v):
    async with using(v.create_sandbox()) as box:
        await handle_files(v, box.fs)
        for kind, lines in (("b", [b"one\n", b"two\n", b"end"]), ("", ["é\n", "two\n", "end"])):
            async with using(box.fs.open("stream", f"w{kind}")) as writer:
                await do(writer.write(lines[0]))
                await do(writer.writelines(lines[1:]))
                await do(writer.flush())
                assert [writer.readable(), writer.writable(), writer.seekable()] == [0, 1, 0]
                await close(writer)
            async with using(box.fs.open("stream", f"r{kind}")) as reader:
                assert [await do(reader.readline()), await do(reader.read(4))] == lines[:2]
                if kind:
                    assert await do(reader.readinto(bytearray(8))) == 3
                else:
                    assert await every(reader) == ["end"]
                assert [reader.readable(), reader.writable(), reader.seekable()] == [1, 0, 0]
                await close(reader)
            for handle, mode in ((writer, "w"), (reader, "r")):
                assert shown(handle, "closed mode name") == [True, mode + kind, "stream"]


@case
async def a_user_runs_processes_and_keeps_its_files(v):
    async with using(v.create_sandbox()) as box:
        ann, bob = (
            await do(box.create_user("ann")),
            await do(box.current_session.create_user("bob")),
        )
        with raising(v.SandboxUserAlreadyExistsError):
            await do(box.create_user("ann"))
        assert shown(ann, "username home_dir") == ["ann", "/home/ann"]
        await run_processes(v, ann)
        await handle_files(v, ann.fs)
        await do(ann.fs.write_text("private", "hers"))
        assert await sh(box.as_user("ann"), "echo $(id -un) $(cat private)") == "ann hers"
        assert await sh(box.current_session.as_user("bob"), "! ls /home/ann && pwd") == "/home/bob"
        with raising(v.SandboxFilesystemError):
            await do(bob.fs.read_text("/home/ann/private"))


async def read_until(stream, text):
    seen = b""
    while text not in seen:
        seen += (
            chunk := await do(stream.receive() if hasattr(stream, "send") else stream.read(99))
        )
        assert chunk, seen


@case
async def a_terminal_has_a_size_input_and_a_status(v):
    script = 'echo "$(stty size) $A"; read line; echo "$(stty size) $line $(id -un)"; cat; exit 4'
    async with using(v.create_sandbox()) as box:
        for runner, user in ((box, b"ubuntu"), (box.current_session, b"root")):
            options = {"env": {"A": "a"}, "cols": 91, "rows": 17, "sudo": user == b"root"}
            async with using(runner.open_interactive("sh", ["-c", script], **options)) as terminal:
                stream = terminal.stream
                await read_until(stream, b"17 91 a")
                await do(terminal.resize(50, 20))
                await send(stream, b"typed\r")
                await read_until(stream, b"20 50 typed " + user)
                if hasattr(stream, "send_eof"):
                    with raising(NotImplementedError):
                        await stream.send_eof()
                else:
                    assert (stream.readable(), stream.writable()) == (True, True)
                await send(stream, b"\x04")
                assert await do(terminal.wait()) == terminal.returncode == 4
                await close(stream)
                await close(terminal)
