"""A token that a forge issues for Git LFS stays outside, and serves only its own transfer."""

import gzip
import json

import pytest

from pinfold.host.network.broker import limits
from pinfold.model.egress.policy import Match, Matcher, Reply, Rule
from tests.support.upstreams import echo
from tests.unit.host.network.broker.rig import BEARER, HOST, INJECT

pytestmark = pytest.mark.anyio

TOKEN = "issued-5be07a1c94d3"
BATCH = "/r.git/info/lfs/objects/batch"
LFS_JSON = ("content-type", "application/vnd.git-lfs+json; charset=utf-8")
WITHOUT_URL = json.dumps({"objects": [{"actions": {"put": {"header": {"Authorization": TOKEN}}}}]})
LFS_ONLY = Rule(Match(Matcher("starts_with", "/r.git/info/lfs/")), INJECT.headers)


def forge(*, authorization=f"Bearer {TOKEN}", origin=None, zipped=False):
    async def app(call):
        if "batch" not in call.target:
            await echo(call)
            return
        href = f"{origin or 'https://' + call.header('host')}/objects/1?v=2"
        action = {"href": href, "header": {"Authorization": authorization}}
        body = json.dumps({"objects": [{"oid": "1", "actions": {"download": action}}]}).encode()
        coding = [("content-encoding", "gzip")] * zipped
        await call.reply(gzip.compress(body) if zipped else body, headers=[LFS_JSON, *coding])

    return app


async def download_action(client, path=BATCH):
    answer = await client.post(path)
    assert TOKEN not in answer.text
    return answer.json()["objects"][0]["actions"]["download"]


@pytest.mark.parametrize("zipped", [False, True])
async def test_the_token_reaches_the_forge_and_never_the_client(start, front, back, zipped):
    rig = await start(forge(zipped=zipped), [LFS_ONLY], back=back)
    action = await download_action(client := rig.client(front))
    answer = await client.get(action["href"], headers=action["header"])
    assert rig.calls[-1].header("authorization") == f"Bearer {TOKEN}"
    assert "authorization" in answer.text
    assert TOKEN not in answer.text + str(answer.headers)


async def test_another_spelling_of_the_path_shows_no_token(start):
    rig = await start(forge(), [LFS_ONLY])
    assert await download_action(rig.client(), "/r.git/info/lfs/v2/batch.json")


async def test_a_forge_may_hand_back_the_login_that_it_was_given(start):
    rig = await start(forge(authorization=BEARER), [LFS_ONLY])
    action = await download_action(client := rig.client())
    await client.get(action["href"], headers=action["header"])
    assert rig.calls[-1].header("authorization") == BEARER


async def test_a_ticket_serves_one_url_and_method(start):
    rig = await start(forge(), [LFS_ONLY])
    ticket = (await download_action(client := rig.client()))["header"]
    await client.get("/api/user", headers=ticket | {"X-Original-URL": "/api/user"})
    assert (rig.calls[-1].target, rig.calls[-1].header("x-original-url")) == (
        "/objects/1?v=2",
        None,
    )
    rig.calls.clear()
    altered = {"Authorization": ticket["Authorization"][:-9] + "A" * 9}
    for answer in (
        await client.delete("/objects/1", headers=ticket),
        await client.get("/objects/1", headers=ticket | {"X-HTTP-Method-Override": "DELETE"}),
        await client.get("/objects/1", headers=altered),
    ):
        assert answer.status_code == 403
    assert not rig.calls


async def test_a_ticket_ends_with_its_secret(start):
    rig = await start(forge(), [LFS_ONLY])
    action = await download_action(rig.client())
    rig.rules = [Rule(LFS_ONLY.match, {"Authorization": "Bearer another-one"})]
    assert (await rig.client().get(action["href"], headers=action["header"])).status_code == 403


async def test_a_ticket_does_not_pass_a_rule_that_answers(start):
    rig = await start(forge(), [LFS_ONLY, Rule(reply=Reply(451))])
    action = await download_action(client := rig.client())
    assert (await client.get(BATCH, headers=action["header"])).status_code == 451


async def test_a_token_is_not_sent_without_tls(start):
    rig = await start(forge(origin=f"http://{HOST}:1"), [LFS_ONLY])
    action = await download_action(client := rig.client())
    assert "only over TLS" in (await client.get(action["href"], headers=action["header"])).text


@pytest.mark.parametrize(
    "body",
    [
        WITHOUT_URL[:-5],
        WITHOUT_URL,
        f'["{TOKEN}"]',
        f'{{"{TOKEN}": "{"x" * limits.LFS_REPLY_SIZE}"}}',
    ],
    ids=["cut short", "no URL", "no object", "too large"],
)
async def test_a_reply_that_cannot_be_checked_is_withheld(start, body):
    rig = await start(lambda call: call.reply(body.encode(), headers=[LFS_JSON]))
    answer = await rig.client().post(BATCH)
    assert (answer.status_code, TOKEN in answer.text) == (502, False)


@pytest.mark.parametrize("alone", [False, True])
async def test_the_forms_of_older_servers_show_no_token(start, alone):
    actions = {"download": {"href": f"https://{HOST}/1", "header": {"Authorization": TOKEN}}}
    each = {"actions": actions, "_links": actions}
    body = json.dumps(each if alone else {"objects": [each]}).encode()
    rig = await start(lambda call: call.reply(body, headers=[LFS_JSON]))
    answer = await rig.client().post(BATCH)
    assert (answer.text.count("Pinfold-Ticket"), TOKEN in answer.text) == (2, False)


@pytest.mark.parametrize("origin", [f"https://{HOST}.", f"https://{HOST}/?_method=TRACE&"])
async def test_a_tickets_url_is_checked_as_any_request_is(start, origin):
    """With its dot, a name would miss its rules, and still be dialled."""
    rig = await start(forge(origin=origin), [LFS_ONLY])
    action = await download_action(client := rig.client())
    assert (await client.get("/", headers=action["header"])).status_code in (405, 421)
    assert len(rig.calls) == 1


async def test_one_connections_tickets_lead_to_few_hosts(start, monkeypatch):
    monkeypatch.setattr(limits, "LFS_ORIGINS", 2)
    origins = (f"https://{HOST}:{port}" for port in (1, 2, 1, 3))

    async def app(call):
        await (forge(origin=next(origins)) if "batch" in call.target else echo)(call)

    client, statuses = (await start(app, [LFS_ONLY])).client(), []
    for _ in range(4):
        action = await download_action(client)
        statuses.append((await client.get(action["href"], headers=action["header"])).status_code)
    assert statuses == [200, 200, 200, 403]
