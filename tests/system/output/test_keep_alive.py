"""A session with the default timeout lasts as long as the commands that someone relies on."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from tests.support.server import eventually, scaled
from tests.system.output.conftest import sandbox_on

TIMEOUT_S = scaled(4, microvm=30)
WORK = ["sh", "-c", f"echo begun; sleep {2 * TIMEOUT_S}; echo done"]


@pytest.fixture
def brief(start_server):
    limit = f'[limits]\ntimeout = "{5 * TIMEOUT_S}s"'
    return start_server(f'[defaults]\ntimeout = "{TIMEOUT_S}s"\n{limit}')


def together(*checks):
    """They mostly sleep."""
    with ThreadPoolExecutor(len(checks)) as pool:
        for outcome in [pool.submit(check) for check in checks]:
            outcome.result()


def reason_once_stopped(sandbox, command):
    eventually(lambda: sandbox.refresh().status == "stopped")
    reason = sandbox.get_command(command.id).info.exit_reason
    return reason and reason.code


def test_waiting_or_a_timeout_of_its_own_keeps_the_sandbox_alive(brief, cli_of):
    cli = cli_of(brief)

    def run():
        sandbox = sandbox_on(brief)
        assert sandbox.run(WORK).stdout == b"begun\ndone\n"
        time.sleep(TIMEOUT_S / 4)
        assert sandbox.run(["true"]).exit_code == 0
        eventually(lambda: sandbox.refresh().status == "stopped")

    def wait():
        assert sandbox_on(brief).start(WORK).wait() == 0

    def follow():
        chunks = sandbox_on(brief).start(WORK).output()
        assert b"".join(chunk.data for chunk in chunks) == b"begun\ndone\n"

    def detached():
        sandbox = sandbox_on(brief)
        assert reason_once_stopped(sandbox, sandbox.start(WORK, timeout="30m")) is None

    def terminal():
        sandbox = sandbox_on(brief)
        assert reason_once_stopped(sandbox, sandbox.terminals.start(WORK, timeout="30m")) is None

    def in_the_cli():
        done = cli("run", "--image", "tiny", "--timeout", "30m", "--", *WORK)
        assert done.stdout == b"begun\ndone\n"

    def unattended():
        sandbox = sandbox_on(brief)
        assert reason_once_stopped(sandbox, sandbox.start(WORK)) == "session_ended"

    def as_vercels_clients():
        assert brief.api.create().run(*WORK, timeout=1_800_000).reason == "session_ended"

    together(run, wait, follow, detached, terminal, in_the_cli, unattended, as_vercels_clients)


def test_a_token_that_may_not_extend_the_timeout_does_not_by_waiting(brief):
    def through(**grant):
        sandbox = sandbox_on(brief)
        sandbox.users.create("coder")
        client = pinfold.Client(url=brief.url, token=brief.mint(sandbox=sandbox.name, **grant))
        return sandbox, pinfold.Sandbox.get(sandbox.name, client=client)

    def of_a_user():
        with pytest.raises(pinfold.CommandInterruptedError):
            through(user="coder")[1].run(WORK, timeout="30m")

    def read_only():
        sandbox, limited = through(readOnly=True)
        with pytest.raises(pinfold.CommandInterruptedError):
            limited.get_command(sandbox.start(WORK).id).result()

    together(of_a_user, read_only)


def test_an_explicit_timeout_holds_and_is_not_taken_for_the_commands_failure(server, cli_of):
    def in_the_sdk():
        with sandbox_on(server, timeout=TIMEOUT_S) as sandbox:
            with pytest.raises(pinfold.SandboxStoppedError, match="reached its timeout") as raised:
                sandbox.run(WORK, timeout="30m")
            error = pickle.loads(pickle.dumps(raised.value))
            assert (error.code, error.stdout) == ("session_ended", b"begun\n")
            with pytest.raises(pinfold.CommandInterruptedError):
                sandbox.get_command(error.command.id).wait()

    def in_the_cli():
        with sandbox_on(server, timeout=2 * TIMEOUT_S) as sandbox:
            done = cli_of(server)(
                "exec", sandbox.name, "--timeout", "30m", "sleep", "99", exits=125
            )
        assert b"sandbox stopped. It reached its timeout" in done.stderr

    together(in_the_sdk, in_the_cli)


@pytest.mark.slow
def test_the_sandbox_is_kept_although_its_deadline_passed_while_the_server_was_down(start_server):
    server = start_server(f'[defaults]\ntimeout = "{TIMEOUT_S}s"')
    script = "until [ -e go ]; do sleep .1; done"
    with ThreadPoolExecutor() as pool:
        sandboxes = [sandbox_on(server)]
        timed = sandboxes[0].start(script, shell=True, timeout="30m")
        sandboxes.append(sandbox_on(server))
        waited = pool.submit(sandboxes[1].start(script, shell=True).wait)
        sandboxes.append(sandbox_on(server))
        ran = pool.submit(sandboxes[2].run, script, shell=True)
        eventually(lambda: len(list(server.home.glob("output/*/*/readers"))) == 2)
        server.stop()
        time.sleep(TIMEOUT_S)
        server.start()
        for sandbox in sandboxes:
            sandbox.run(["touch", "go"])
        assert (timed.wait(), waited.result(), ran.result().exit_code) == (0, 0, 0)


@pytest.mark.slow
def test_the_longest_session_is_the_limit(brief):
    sandbox = sandbox_on(brief)
    with pytest.raises(pinfold.CommandInterruptedError, match="reached its timeout"):
        sandbox.run(["sleep", "999"])
    assert next(sandbox.sessions()).timeout.total_seconds() == 5 * TIMEOUT_S


@pytest.mark.slow
def test_the_sandbox_of_a_client_that_was_killed_times_out(start_server, cli_of):
    server = start_server(f'[defaults]\ntimeout = "{TIMEOUT_S}s"')
    process = cli_of(server).spawn("run", "--image", "tiny", "sh", "-c", "echo up; sleep 999")
    assert process.stdout.readline() == b"up\n"
    process.kill()
    eventually(lambda: cli_of(server).json("ls")[0]["status"] == "stopped")
