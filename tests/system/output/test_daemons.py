"""What a command's background processes print after its exit is kept."""

import time

from tests.support.api import text_of
from tests.support.server import eventually
from tests.system.output.conftest import output_on_disk, sandbox_on, zeroes

MIB = 1 << 20


def daemon(*steps):
    """A script whose daemon takes each step once a file named by the step's number exists."""
    body = "".join(f"until [ -e {n} ]; do sleep .1; done; {step}; " for n, step in enumerate(steps))
    return f"({body}) & echo started"


def so_far(command):
    return b"".join(chunk.data for chunk in command.output(follow=False))


def test_logs_shows_it_and_whoever_waits_is_not_held_up(server, create, cli_of):
    box, cli = create(), cli_of(server)
    ran = box.run("sh", "-c", daemon("echo later", "echo last >&2"))
    assert (ran.stdout, ran.code) == ("started\n", 0)
    box.sh("touch 0")
    path = f"{box.session_path}/cmd/{ran.command['id']}"
    eventually(lambda: text_of(box.logs(path), "stdout") == "started\nlater\n")
    assert cli("logs", box.name, ran.command["id"]).stdout == b"started\nlater\n"

    following = cli.spawn("logs", "--follow", box.name, ran.command["id"])
    assert following.stdout.read(14) == b"started\nlater\n"
    box.sh("touch 1")
    assert (following.stderr.read(), following.wait()) == (b"last\n", 0)


def test_it_is_kept_across_a_restart_and_a_stop_but_is_no_part_of_the_result(start_server):
    server = start_server()
    sandbox = sandbox_on(server, persistent=True)
    last = "trap 'echo bye; exit' TERM; echo two; while :; do sleep .1; done"
    command = sandbox.start(daemon("echo one", last), shell=True)
    assert command.wait() == 0
    sandbox.run(["touch", "0"])
    eventually(lambda: so_far(command) == b"started\none\n")
    server.kill()
    server.start()
    sandbox.run(["touch", "1"])
    eventually(lambda: so_far(command) == b"started\none\ntwo\n")
    sandbox.stop()
    server.restart()
    stdout = b"".join(c.data for c in command.output(daemons="follow") if c.stream == "stdout")
    assert stdout == b"started\none\ntwo\nbye\n"
    result = sandbox.get_command(command.id).result()
    assert (result.stdout, result.exit_code, result.exit_reason) == (b"started\n", 0, None)


def test_it_counts_against_the_sandboxs_disk(server):
    with sandbox_on(server, disk="16M") as sandbox:
        for _ in range(4):
            sandbox.run(daemon(f"{zeroes(20)}; mktemp -p . done.XXXXXX; sleep 99"), shell=True)
        sandbox.run(["touch", "0"])
        eventually(lambda: sandbox.run("ls | grep -c done", shell=True).stdout == b"4\n")
        assert 4 * MIB < output_on_disk(server, sandbox) <= 16 * MIB


def test_only_so_many_are_listened_to_and_none_counts_as_running(server):
    with sandbox_on(server) as sandbox:
        quiet = sandbox.start("sleep 601 &", shell=True)
        chatty = sandbox.start("while sleep .1; do echo tick; done &", shell=True)
        for _ in range(260):
            sandbox.run("sleep 600 &", shell=True)
        assert b"is not kept" in so_far(quiet)
        assert b"sleep 601" in sandbox.run(["ps"]).stdout
        time.sleep(0.3)
        assert set(so_far(chatty).split()) == {b"tick"}
