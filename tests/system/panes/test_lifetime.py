from datetime import UTC, datetime, timedelta

import pytest

import pinfold
from tests.support.server import TINY
from tests.support.tmux import settles


@pytest.mark.slow
def test_a_printing_terminal_keeps_its_session_with_no_client_and_across_a_restart(start_server):
    server = start_server()
    client = pinfold.Client(url=server.url, token=server.token)
    sandbox = pinfold.Sandbox.create(client=client, image=TINY, timeout=90)
    sandbox.terminals.start("while sleep 0.2; do echo .; done", shell=True, keep_alive="10m")
    settles(lambda: sandbox.refresh().expires_at - datetime.now(UTC) > timedelta(minutes=9), True)
    deadline = sandbox.info.expires_at
    server.restart()
    settles(lambda: sandbox.refresh().expires_at > deadline, True)


@pytest.mark.slow
def test_a_session_ends_once_its_terminal_falls_silent(server):
    client = pinfold.Client(url=server.url, token=server.token)
    with pinfold.Sandbox.create(client=client, image=TINY, timeout=3) as sandbox:
        script = "for n in $(seq 20); do echo $n; sleep 0.2; done; touch /tmp/finished; cat"
        sandbox.terminals.start(script, shell=True, keep_alive=3)
        settles(lambda: sandbox.refresh().status, "stopped")
        assert next(sandbox.sessions()).timeout > timedelta(seconds=6)
        assert sandbox.files.exists("/tmp/finished")


def test_a_users_token_cannot_keep_a_session_alive(server):
    client = pinfold.Client(url=server.url, token=server.token)
    with pinfold.Sandbox.create(client=client) as sandbox:
        sandbox.users.create("guest")
        token = server.mint(sandbox=sandbox.name, user="guest")
        lent = pinfold.Sandbox.get(sandbox.name, client=pinfold.Client(url=server.url, token=token))
        with pytest.raises(pinfold.ForbiddenError, match="keepAlive"):
            lent.terminals.start(keep_alive="1h")
