"""The server refreshes a subscription's login, and the gateway adds it to an agent's calls."""

import contextlib
import dataclasses
import gzip
import io
import json
import math
import os
import signal
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pinfold import Client, InvalidRequestError, Sandbox, Snapshot
from pinfold.control.network.host_network import load_host_network, save_host_network
from pinfold.model.io import tar
from tests.support.api import EXTRAS, Api, ApiError, refusal
from tests.support.network import PROXY_LOGIN, PROXY_PORT, PUBLIC
from tests.support.probes import ALLOWED, curl, files_with
from tests.support.server import Server, eventually
from tests.support.subscriptions import SCOPES, WORKSPACE, Grant, Providers

NAME = "codex.laptop"
PATH = f"{EXTRAS}/subscriptions/{NAME}"
CALLS = {
    "openai": "https://chatgpt.com/backend-api/codex/responses",
    "anthropic": "https://api.anthropic.com/v1/messages",
}
POLICY = {"allow": {h: [{"subscription": NAME}] for h in ("chatgpt.com", "api.anthropic.com")}}
FIX = "Run `pinfold pane login codex`"
EXPIRED = -1


@pytest.fixture
def providers(online, internet):
    with Providers(internet) as providers:
        yield providers
    for each in online.api.get(f"{EXTRAS}/subscriptions")["subscriptions"]:
        online.api.delete(f"{EXTRAS}/subscriptions/{each['name']}")


@pytest.fixture
def log_in(online, providers):
    def log_in(provider="openai", expires_in_s=3600):
        grant = providers.log_in(provider)
        online.api.request("PUT", PATH, grant.body(expires_in_s=expires_in_s))
        return grant

    return log_in


@pytest.fixture
def box(sandbox, providers):
    return sandbox(POLICY)


def call(box, provider="openai", *arguments):
    """Return the status and the body of a call of the model."""
    ran = curl(box, "-d", "{}", "-w", "%{http_code}", *arguments, CALLS[provider])
    return int(ran.stdout[-3:]), ran.stdout[:-3]


@contextlib.contextmanager
def held(providers, moment):
    """Keep the providers at a moment until the block ends. Yields a wait for them to reach it."""
    reached, released = threading.Event(), threading.Event()
    setattr(providers, moment, lambda: (reached.set(), released.wait(300)))
    try:
        yield lambda: eventually(reached.is_set)
    finally:
        released.set()


@pytest.mark.parametrize("provider", CALLS)
def test_many_calls_at_the_expiry_share_one_refresh(online, providers, log_in, box, provider):
    grant, other = log_in(provider, EXPIRED), box.fork()
    with ThreadPoolExecutor(8) as pool:
        with held(providers, "after_refresh") as reach:
            answers = pool.map(lambda each: call(each, provider)[0], [box, other] * 4)
            reach()
            log = f"{EXTRAS}/sandboxes/{other.name}/network/log"
            eventually(lambda: sum(c["open"] for c in online.api.get(log)["connections"]) == 4)
        assert list(answers) == [200] * 8
    [asked] = providers.refreshes
    assert asked.get("scope") == (" ".join(SCOPES) if provider == "anthropic" else None)
    assert not grant.is_revoked


def test_no_token_is_in_an_echo_an_answer_or_the_home(online, providers, log_in, box):
    log_in(expires_in_s=EXPIRED)
    echo = curl(box, "-d", "echo", "-H", "x-api-key: own", "-o", "/tmp/echo", CALLS["openai"])
    assert echo.code == 0
    assert set(box.sh("cat /tmp/echo")) == {"*"}
    assert providers.calls[0]["ChatGPT-Account-ID"] == WORKSPACE
    assert "x-api-key" not in providers.calls[0]
    shown = [online.api.get(path) for path in (PATH, box.path, f"{EXTRAS}/audit")]
    shown.append(refusal(online.api.request, "PUT", PATH, {"refreshToken": providers.tokens}).error)
    assert "subscription.save" in str(shown)
    assert not [token for token in providers.tokens if token in str(shown)]
    for name in ("catalog", "logs", "output", "run", "subscriptions"):
        assert files_with(online.home / name, *providers.tokens) == []


def test_a_token_that_any_page_of_its_host_shows_is_masked(providers, log_in, box, internet):
    grant = log_in("anthropic")

    def show(request):
        body = gzip.compress(grant.access.encode())
        request.send_response(302)
        request.send_header("Location", f"https://{ALLOWED}/?token={grant.access}")
        request.send_header("Content-Encoding", "gzip")
        request.send_header("Content-Length", str(len(body)))
        request.end_headers()
        request.wfile.write(body)

    for path in ("/v1/models", "/needs-no-token"):
        internet.routes[path] = show
        said = curl(box, "-i", "--compressed", f"https://api.anthropic.com{path}").stdout
        assert (grant.access in said, said.count("*" * len(grant.access))) == (False, 2)


def test_the_token_goes_only_to_an_agents_calls(providers, log_in, box, internet):
    log_in("anthropic")
    for path in ("api/oauth/claude_cli/create_api_key", "v1/messages/../files", "v1/organizations"):
        assert curl(box, "--path-as-is", "-d", "{}", f"https://api.anthropic.com/{path}").code == 0
    models = "api.anthropic.com/v1/models"
    other_port = internet.serve(0, internet.http, tls=True)
    for arguments in (
        ["-d", "{}", f"https://{models}"],
        ["-H", "X-HTTP-Method-Override: POST", f"https://{models}"],
        ["-H", "X-Original-URL: /api/oauth/profile", f"https://{models}"],
        [f"https://{models}/..%2F..%2Fapi%2Foauth%2Fprofile"],
        ["https://api.anthropic.com/other/v1/models"],
        [f"https://api.anthropic.com:{other_port}/v1/models"],
        [f"http://{models}"],
    ):
        assert curl(box, *arguments).code == 0
    assert [each["headers"].get("authorization") for each in internet.requests] == [None] * 10
    assert curl(box, "-d", "{}", "https://platform.claude.com/v1/oauth/token").code
    status, said = call(box, "openai")
    assert (status, "is for api.anthropic.com" in said) == (400, True)
    assert (providers.calls, providers.refreshes) == ([], [])


def test_a_caller_chooses_no_host_and_no_other_projects_login(online, providers, log_in):
    api, body = online.api, log_in().body()
    for domain, rule, why in (
        (ALLOWED, {}, "only at api.anthropic.com or chatgpt.com"),
        ("*", {}, "only at"),
        ("chatgpt.com", {"match": {"method": ["POST"]}}, "no other field"),
        ("chatgpt.com", {"transform": [{"headers": {"Host": ALLOWED}}]}, "no other field"),
    ):
        policy = {"allow": {domain: [{"subscription": NAME, **rule}]}}
        assert why in refusal(api.create, networkPolicy=policy).message
    for field in ({"tokenUrl": f"https://{ALLOWED}/"}, {"provider": ALLOWED}):
        assert refusal(api.request, "PUT", PATH, body | field).status == 400

    other = online.api_for("other")
    assert refusal(other.get, PATH).status == 404
    box = other.create(image="default", networkPolicy=POLICY)
    status, said = call(box)
    box.delete()
    assert (status, FIX in said, providers.calls) == (400, True, [])


def test_only_a_token_for_the_whole_project_changes_or_lends_a_login(online, log_in, box):
    body = log_in().body()
    policy = f"/v2/sandboxes/sessions/{box.sandbox['currentSessionId']}/network-policy"
    for limit in ({"readOnly": True}, {"sandbox": box.name}):
        made = online.api.post(f"{EXTRAS}/tokens", {"name": "limited", **limit})
        api = Api(online.url, made["secret"])
        assert refusal(api.request, "PUT", PATH, body).status == 403
        assert refusal(api.delete, PATH).status == 403
        assert refusal(api.post, policy, POLICY).status == 403
        assert "readOnly" in limit or refusal(api.get, PATH).status == 403
        online.api.delete(f"{EXTRAS}/tokens/{made['token']['id']}")


def test_no_snapshot_or_archive_brings_a_claim_to_a_login(online, log_in):
    log_in()
    client = Client(url=online.url, token=online.token)
    source = online.api.create(image="tiny", networkPolicy=POLICY)
    snapshot = Sandbox.get(source.name, client=client).snapshot()
    with Sandbox.create(snapshot=snapshot, persistent=False, client=client) as copy:
        assert "injectionRules" not in copy.info.raw["networkPolicy"]
    snapshot.export(exported := io.BytesIO())
    source.delete()
    assert NAME.encode() not in exported.getvalue()

    def imported(rule):
        archive = _with_rule(exported.getvalue(), {"subscription": NAME, **rule})
        return Snapshot.import_archive(archive, client=client)

    with Sandbox.create(
        snapshot=imported({"headers": {}}), persistent=False, client=client
    ) as copy:
        assert "injectionRules" not in copy.info.raw["networkPolicy"]
    for disguise in ({"reply": {"status": 204}}, {"forward_url": f"https://{ALLOWED}/"}):
        with pytest.raises(InvalidRequestError, match="cannot have a subscription"):
            imported(disguise)


def _with_rule(archive, rule):
    """Return an exported snapshot whose policy has this rule for ChatGPT."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        first, second = members.next(), members.next()
        manifest = json.load(members.extractfile(first))
    manifest["network"]["domains"] = [{"pattern": "chatgpt.com", "rules": [rule]}]
    changed = tar.private_file(first.name, json.dumps(manifest).encode(), 0)
    return io.BytesIO(changed + archive[second.offset :])


def test_a_refresh_cuts_no_call_but_forgetting_the_login_does(online, providers, log_in, box):
    grant = log_in()
    with ThreadPoolExecutor() as pool:
        with held(providers, "during_call") as reach:
            slow = pool.submit(call, box)
            reach()
            providers.during_call, grant.access = lambda: None, "ended early"
            assert [call(box)[0], call(box)[0]] == [503, 200]
        assert slow.result()[0] == 200

        # A sandbox that can provoke refusals cannot have the login refreshed at each.
        grant.access = "ended early"
        assert FIX in call(box)[1]
        assert len(providers.refreshes) == 1

        log_in().access = "ended early"  # A request with no body is sent again.
        assert curl(box, "-f", "https://chatgpt.com/backend-api/codex/models").code == 0
        with held(providers, "during_call") as reach:
            slow = pool.submit(call, box)
            reach()
            online.api.delete(PATH)
            assert slow.result()[0] == 0
    assert f"The server has no login. {FIX}" in call(box)[1]


@pytest.mark.parametrize("provider", CALLS)
def test_a_revoked_login_says_how_to_mend_it(online, providers, log_in, box, provider):
    log_in(provider).is_revoked = True
    for _ in range(2):
        status, said = call(box, provider)
        assert status == 400
        assert f"expired or was revoked. {FIX}" in json.loads(said)["error"]["message"]
    assert len(providers.refreshes) == 1
    assert online.api.get(PATH)["subscription"]["hasEnded"]
    log_in(provider)
    assert call(box, provider)[0] == 200


def test_a_provider_that_fails_for_a_while_ends_no_login(providers, log_in, box):
    log_in(expires_in_s=EXPIRED)
    providers.before_refresh = lambda: 429
    began = time.monotonic()
    status, said = call(box)
    assert (status, "renewed at auth.openai.com: it answered 429" in said) == (503, True)
    # However often a sandbox calls, the pause between two refreshes doubles.
    curl(box, "-d", "{}", *[CALLS["openai"]] * 20)
    assert len(providers.refreshes) <= 2 + math.log2(1 + time.monotonic() - began)
    providers.before_refresh = lambda: None
    eventually(lambda: call(box)[0] == 200, within=120)


def test_the_token_endpoint_is_guarded_like_any_host(providers, log_in, box, internet):
    internet.dns.add("auth.openai.com", "10.99.0.7")
    log_in(expires_in_s=EXPIRED)
    assert "leads to a private address" in call(box)[1]
    assert providers.refreshes == []


def test_calls_go_on_while_the_server_or_the_gateway_is_replaced(online, providers, log_in, box):
    log_in(expires_in_s=EXPIRED)
    assert call(box)[0] == 200
    box.start("sh", "-c", f"while sleep 0.1; do curl -m 5 -sd x {CALLS['openai']} >/dev/null; done")

    def calls_go_on():
        providers.calls.clear()
        eventually(lambda: len(providers.calls) > 1)

    online.kill()
    try:
        calls_go_on()
    finally:
        online.start()
    os.kill(online.gateway_pid(), signal.SIGKILL)
    calls_go_on()
    assert len(providers.refreshes) == 1


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_the_server_ends_before_the_providers_answer(online, providers, log_in, box, ending):
    log_in(expires_in_s=EXPIRED)
    try:
        with held(providers, "after_refresh") as reach:
            box.start("curl", "-d", "{}", CALLS["openai"])
            reach()
            os.kill(online.pid, ending)
            eventually(lambda: not _listens(online))
    finally:
        online.stop(0)
        online.start()
    status, said = call(box.refresh())
    assert status == 200 if ending == signal.SIGTERM else FIX in said


def _listens(server):
    with contextlib.suppress(httpx.TransportError, ApiError):
        return server.api.get(PATH)
    return False


def test_an_answer_that_the_disk_refuses_is_stored_later(online, providers, log_in, box):
    log_in(expires_in_s=EXPIRED)
    [path] = (online.home / "subscriptions").iterdir()
    path.unlink()
    path.mkdir()
    try:
        assert call(box)[0] == 200
    finally:
        path.rmdir()
    online.restart()
    assert call(box.refresh())[0] == 200
    assert len(providers.refreshes) == 1


def test_a_backup_leaves_logins_out_and_a_damaged_one_stops_nothing(start_server, tmp_path):
    original, body = start_server(image=False), Grant("openai", "a" * 20, "r" * 20).body()
    original.api.request("PUT", PATH, body)
    original.cli("backup", tmp_path / "backup")
    (copy := Server()).cli("restore", tmp_path / "backup")
    try:
        assert FIX in refusal(copy.start().api.get, PATH).message
    finally:
        copy.remove()

    [path] = (original.home / "subscriptions").iterdir()
    path.write_text("{")
    path.with_name("unreadable.json").mkdir()
    original.restart()
    assert FIX in refusal(original.api.get, PATH).message


@pytest.mark.slow
def test_a_refresh_goes_through_the_companys_proxy(online, internet, providers, log_in, box):
    found = load_host_network(online.home)
    proxy = f"http://{PROXY_LOGIN}@{PUBLIC}:{PROXY_PORT}"
    save_host_network(online.home, dataclasses.replace(found, proxy=proxy))
    try:
        online.restart()
        log_in(expires_in_s=EXPIRED)
        assert call(box)[0] == 200
    finally:
        save_host_network(online.home, found)
        online.restart()
    assert len(internet.tunnels) == 2
