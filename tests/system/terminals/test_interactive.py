"""The WebSocket as Vercel's clients use it."""

import json

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.server import eventually


@pytest.fixture(scope="module")
def session(server):
    box = server.api.create()
    yield box.session_path
    box.delete(deleteOrphanSnapshots=True)


@pytest.fixture
def dial(server, session):
    def opened():
        answer = server.api.post(f"{session}/interactive", json={})
        return connect(f"{answer['url']}?token={answer['token']}", proxy=None)

    return opened


def start(socket, script, **more):
    message = {"type": "start", "command": "sh", "args": ["-c", script], "cols": 90, "rows": 30}
    socket.send(json.dumps(message | more))


def until_closed(socket):
    *output, last = socket
    return b"".join(output), json.loads(last)


def test_a_program_gets_its_size_variables_input_and_resizes(dial):
    with dial() as socket:
        start(
            socket, "echo $A $PWD $(stty size); read x; stty size; exit 7", env=["A=b=c"], cwd="/"
        )
        assert socket.recv(30).startswith(b"b=c / 30 90")
        socket.send(json.dumps({"type": "resize", "cols": 50, "rows": 10}))
        socket.send(b"\n")
        output, last = until_closed(socket)
    assert output.split() == [b"10", b"50"]
    assert last == {"type": "exit", "code": 7}


def test_the_program_is_hung_up_when_its_client_goes(server, session, dial):
    with dial() as socket:
        start(socket, "echo up; exec sleep 600")
        socket.recv(30)
    eventually(lambda: server.api.get(f"{session}/cmd")["commands"][0]["exitCode"] == 129)


def test_a_missing_program_is_explained_in_the_terminal(dial):
    with dial() as socket:
        start(socket, "", command="no-such-program")
        output, last = until_closed(socket)
    assert b"no-such-program" in output
    assert last["code"] == 127


@pytest.mark.parametrize(
    "first", [b"ls", "{", '{"type":"start","env":["A"]}', '{"type":"attach","id":"cmd_none"}']
)
def test_a_bad_opening_gets_an_error(dial, first):
    with dial() as socket:
        socket.send(first)
        assert until_closed(socket)[1]["error"]["status"] in (400, 404)


def test_the_socket_needs_a_ticket(server, session):
    url = server.api.post(f"{session}/interactive", json={})["url"]
    for token in ("", server.token):
        with pytest.raises(InvalidStatus, match="401"), connect(f"{url}?token={token}", proxy=None):
            pass


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "box.example:8443", "X-Forwarded-Proto": "https"},
        {"X-Forwarded-Host": "box.example:8443, inner", "X-Forwarded-Proto": "https, http"},
        {"Forwarded": 'for=192.0.2.1;proto=https;host="box.example:8443"'},
    ],
)
def test_the_url_is_the_one_in_front_of_a_proxy(server, session, headers):
    url = server.api.post(f"{session}/interactive", json={}, headers=headers)["url"]
    assert url == "wss://box.example:8443/pinfold/v1/interactive"
