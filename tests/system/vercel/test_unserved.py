"""What a later client asks for and the server does not serve is refused by name, never dropped."""

import pytest

from tests.support.api import SANDBOXES

AS_VERCELS = {"User-Agent": "vercel/sandbox/9.0.0 (Node.js/v24.0.0)"}


def message_of(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"networkId": "net_1"}, "networkId"),
        ({"credentials": {"npm": True}}, "credentials"),
        ({"expiryNotificationLeadTime": 60_000}, "expiryNotificationLeadTime"),
        ({"encrypted": False}, "encrypted"),
        ({"resources": {"gpus": 1}}, "gpus"),
        ({"mounts": {"/d": {"drive": "any", "subPath": "a"}}}, "subPath"),
        ({"source": {"type": "tarball", "url": "https://a.test", "sha256": "0"}}, "sha256"),
    ],
)
def test_a_field_of_a_creation(server, body, name):
    assert name in message_of(server.api.http.post("/v3/sandboxes", json={"image": "tiny"} | body))


def test_a_field_that_asks_for_nothing_is_taken(create):
    box = create(networkId=None, credentials={"npm": False}, later=None, __private=True)
    assert box.sandbox["status"] == "running"


def test_a_field_of_any_other_call(server, box):
    for path, body in {
        f"{box.session_path}/cmd": {"command": "true"},
        f"{box.session_path}/stop": {},
        f"{box.session_path}/snapshot": {},
        "/v1/drives/unmade": {},
    }.items():
        assert "dryRun" in message_of(server.api.http.post(path, json=body | {"dryRun": True}))
    assert server.api.get(box.session_path)["session"]["status"] == "running"


def test_a_query_parameter(server, box):
    path = f"{SANDBOXES}/{box.name}"
    assert "ifStopped" in message_of(server.api.http.delete(path, params={"ifStopped": "true"}))
    assert server.api.get(path, teamId="any", __private="1")["sandbox"]["name"] == box.name


def test_a_route_is_not_taken_for_a_missing_file(server, box):
    path = f"/v9/sandboxes/sessions/{box.id}/fs/read"
    assert path in message_of(server.api.http.post(path, headers=AS_VERCELS))
    assert server.api.http.post(path).status_code == 404
