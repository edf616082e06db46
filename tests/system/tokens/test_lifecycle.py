"""Making tokens, and their ends."""

import json
import pwd
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from pinfold import AuthenticationError, CapacityError, Client, ForbiddenError, NotFoundError
from pinfold.cli.operator.local_token import grant_local_token
from pinfold.control.auth import tickets
from pinfold.control.auth import tokens as registry
from pinfold.control.auth.minting import Grant
from pinfold.control.auth.tokens import MAX_SANDBOX_TOKENS
from pinfold.model.tokens import Caller
from pinfold.sdk.admin.tokens import AsyncTokens, Tokens
from tests.support.api import Api, refusal
from tests.support.server import eventually
from tests.system.tokens.world import INTERACTIVE, PORT, TOKENS, WHOAMI, open_socket, socket_status


def client_of(server, made=None):
    return Client(url=server.url, token=made.secret if made else server.token)


def is_good(server, token):
    return Api(server.url, token).http.get(WHOAMI).status_code == 200


def test_a_token_makes_none_that_is_wider_or_longer_lived(guarded, box):
    other = guarded.api.create()
    whole = Api(guarded.url, guarded.mint(expiration=600_000))
    narrow = Api(guarded.url, whole.post(TOKENS, {"sandbox": box.name})["secret"])
    for maker in (whole, narrow):
        for wider in ({"project": "other"}, {"expiration": 600_001}):
            assert refusal(maker.post, TOKENS, wider).status == 403
    assert refusal(whole.post, TOKENS, {"operator": True}).status == 403
    assert refusal(narrow.post, TOKENS, {"operator": True}).status in (400, 403)
    assert refusal(narrow.post, TOKENS, {"sandbox": other.name}).status == 403
    made = narrow.post(TOKENS, {})["token"]
    assert made["sandbox"] == box.name
    assert made["expiresAt"] == whole.get(WHOAMI)["token"]["expiresAt"]
    other.delete()


@pytest.mark.parametrize(
    "grant",
    [{"read_only": True}, {"user": "coder"}, {"sandbox": ""}, {"project": ""}, {"expiration": 0}],
)
def test_a_restriction_is_never_ignored(guarded, grant):
    assert refusal(guarded.mint, **grant).message.startswith(*grant)


def test_revoking_a_token_revokes_all_that_came_from_it(guarded):
    operator = client_of(guarded)
    line = [Tokens.create("first", project="family", client=operator)]
    for _ in range(2):
        line.append(Tokens.create(jwt=True, client=client_of(guarded, line[-1])))
    bystander = Tokens.create(project="family", client=operator)
    assert ("." in line[0].secret, line[1].secret.count(".")) == (False, 2)
    assert line[0].secret not in repr(line[0])

    assert Tokens.revoke(line[0].info.id, client=operator) == [each.info for each in line]
    for made in line:
        with pytest.raises(AuthenticationError):
            Tokens.current(client=client_of(guarded, made))
    assert Tokens.list(client=client_of(guarded, bystander)) == [bystander.info]


@pytest.mark.anyio
async def test_a_token_sees_and_revokes_none_wider_than_itself(guarded, box):
    operator = client_of(guarded)
    whole = await AsyncTokens.create(client=operator)
    narrow, sibling = [await AsyncTokens.create(sandbox=box.name, client=operator) for _ in "12"]
    root = await AsyncTokens.current(client=operator)
    for made, hidden in ((whole, [root]), (narrow, [root, whole.info, sibling.info])):
        client = client_of(guarded, made)
        listed = await AsyncTokens.list(client=client)
        assert narrow.info in listed
        for token in hidden:
            assert token not in listed
            with pytest.raises(NotFoundError):
                await AsyncTokens.revoke(token.id, client=client)
    assert await AsyncTokens.revoke(narrow.info.id, client=client) == [narrow.info]
    with pytest.raises(ForbiddenError):
        await AsyncTokens.create(project="other", client=client_of(guarded, whole))


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_open_streams_and_sockets_end_with_their_token(guarded, box, how):
    box.start("nc", "-ll", "-p", str(PORT), "-e", "cat")
    quiet = box.start("sh", "-c", "echo ready; sleep 600")
    eventually(lambda: f":{PORT}" in box.sh("netstat -ltn"))
    made = guarded.api.post(TOKENS, {"expiration": 5000} if how == "expired" else {})
    api = Api(guarded.url, made["secret"])
    ticket = f"{INTERACTIVE}?token={api.post(f'{box.session_path}/interactive')['token']}"
    with (
        api.http.stream("GET", f"{quiet}/logs") as logs,
        open_socket(guarded, f"{box.extras_path}/ports/{PORT}", made["secret"]) as port,
        open_socket(guarded, ticket) as terminal,
    ):
        terminal.send(json.dumps({"type": "start", "command": "cat", "cols": 80, "rows": 24}))
        if how == "revoked":
            for socket in (port, terminal):
                socket.send(b"x")
                assert socket.recv(30)
            guarded.api.delete(f"{TOKENS}/{made['token']['id']}")
        else:
            assert refusal(api.get, quiet, wait=True).status == 401
        with pytest.raises(httpx.RemoteProtocolError):
            logs.read()
        for socket in (port, terminal):
            with pytest.raises(ConnectionClosed):
                [socket.recv(30) for _ in range(100)]
            assert socket.close_code == 1008
    assert socket_status(guarded, ticket) == 401
    assert box.api.get(quiet)["command"]["exitCode"] is None


def test_tickets_are_brief_and_limited(monkeypatch):
    issued, caller = tickets.Tickets(), Caller(project="p", subject="s", expires_at=2**60)
    monkeypatch.setattr(tickets, "now_ms", lambda: 0)
    first, *_ = [issued.issue(caller, "session") for _ in range(tickets.MAX_TICKETS)]
    assert issued.find(first).session_id == "session"
    with pytest.raises(CapacityError):
        issued.issue(caller, "session")
    monkeypatch.setattr(tickets, "now_ms", lambda: 60_000)
    assert issued.find(first) is None
    assert issued.find(issued.issue(caller, "session"))


@pytest.mark.anyio
async def test_a_maker_that_was_revoked_while_its_call_waited_makes_nothing():
    empty = SimpleNamespace(read=SimpleNamespace(tokens=SimpleNamespace(all=list)))
    tokens = registry.Tokens(empty, events=None, images=None, oidc=None)
    maker = Caller(project="p", subject="s", expires_at=2**60, token_id="tok_gone")
    with pytest.raises(AuthenticationError, match="revoked"):
        await tokens.create(maker, Grant(project="p"))
    with tokens.watch(maker) as watch:
        assert watch.ended


def test_an_upload_ends_with_its_token(guarded, box):
    made = guarded.api.post(TOKENS, {})

    def body():
        yield b'{"command": "touch",'
        guarded.api.delete(f"{TOKENS}/{made['token']['id']}")
        yield b'"args": ["/tmp/late"], "wait": true}'

    http, headers = Api(guarded.url, made["secret"]).http, {"Content-Type": "application/json"}
    assert http.post(f"{box.session_path}/cmd", content=body(), headers=headers).status_code == 401
    assert box.run("test", "-e", "/tmp/late").code == 1


@pytest.mark.slow
def test_tokens_outlast_a_crash_and_setup_replaces_its_own(start_server):
    server, nobody = start_server(), pwd.getpwnam("nobody")
    box = server.api.create(persistent=False)
    kept, orphaned = server.mint(), server.mint(sandbox=box.name)
    revoked = server.api.post(TOKENS, {})
    server.api.delete(f"{TOKENS}/{revoked['token']['id']}")
    local = grant_local_token(server.home, nobody)
    box.stop()
    server.kill()
    stored = b"".join(path.read_bytes() for path in server.home.glob("catalog/*"))
    for token in (kept, local, server.token):
        assert token.encode() not in stored + server.log().encode()
    # As if it had died between deleting a sandbox and revoking its tokens.
    with closing(sqlite3.connect(server.home / "catalog/catalog.db")) as catalog, catalog:
        catalog.execute("DELETE FROM sandboxes")

    server.start()
    assert (is_good(server, kept), is_good(server, revoked["secret"])) == (True, False)
    assert eventually(lambda: not is_good(server, orphaned))
    assert grant_local_token(server.home, nobody) == local
    listed = {each.get("name"): each["id"] for each in server.api.get(TOKENS)["tokens"]}
    assert set(listed) == {None, "setup:root", "setup:nobody"}

    server.api.delete(f"{TOKENS}/{listed['setup:root']}")
    assert not is_good(server, local)
    assert is_good(server, grant_local_token(server.home, nobody))


@pytest.mark.slow
def test_a_sandbox_cannot_use_up_its_projects_tokens(guarded, box):
    api = Api(guarded.url, guarded.mint(sandbox=box.name))
    for _ in range(MAX_SANDBOX_TOKENS - 1):
        api.post(TOKENS, {})
    assert "Revoke some" in refusal(api.post, TOKENS, {}).message
    assert len(api.everything(TOKENS, "tokens", limit=100)) == MAX_SANDBOX_TOKENS
    assert is_good(guarded, guarded.mint())
