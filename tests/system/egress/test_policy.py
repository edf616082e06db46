"""Setting a policy, what its rules do, and the record of what it decided."""

import json

import jwt

from tests.support.api import EXTRAS, SANDBOXES, refusal
from tests.support.network import OTHER_PUBLIC, PRIVATE, PUBLIC
from tests.support.probes import (
    ALLOWED,
    DENIED,
    ONLY_ALLOWED,
    Conversation,
    curl,
    injecting,
    log_of,
    set_policy,
    verdicts,
    wget,
)

SECRET = "sk-70d5e2b8c14a96f3"
INJECT = {"transform": [{"headers": {"Authorization": SECRET}}]}


def test_the_response_has_its_own_shape(sandbox):
    match = {"path": {"startsWith": "/v1"}, "method": ["POST"]}
    allow = {
        "z.test": [{"match": match, **INJECT}],
        "*.a.test": [],
        "f.test": [{"forwardURL": "https://proxy.test/in"}],
        "r.test": [{"response": {"statusCode": 204}}],
    }
    subnets = {"allow": ["203.0.113.0/24"], "deny": [f"{OTHER_PUBLIC}/32"]}
    box = sandbox({"allow": allow, "subnets": subnets}, image="tiny")
    injection = {"domain": "z.test", "headerNames": ["Authorization"], "match": match}
    assert box.session["networkPolicy"] == box.sandbox["networkPolicy"]
    assert box.session["networkPolicy"] == {
        "mode": "custom",
        "allowedDomains": [*allow],
        "allowedCIDRs": subnets["allow"],
        "deniedCIDRs": subnets["deny"],
        "injectionRules": [injection | {"matchDimensions": ["path", "method"]}],
        "forwardRules": [{"domain": "f.test", "forwardURL": "https://proxy.test/in"}],
        "responseRules": [{"domain": "r.test", "statusCode": 204}],
    }
    assert set_policy(box, {"mode": "allow-all"}) == {"mode": "allow-all"}
    assert set_policy(box, {"allow": []}) == {"mode": "deny-all"}


def test_merging_keeps_secrets_and_replacing_drops_them(sandbox, internet):
    box = sandbox(injecting(SECRET))
    merged = set_policy(box, {"allow": [DENIED], "merge": True})
    assert set(merged["allowedDomains"]) == {ALLOWED, DENIED}
    assert curl(box, "-f", f"https://{DENIED}/", f"https://{ALLOWED}/").code == 0
    set_policy(box, injecting("newer-0c5d81e7") | {"merge": True})
    curl(box, f"https://{ALLOWED}/")
    set_policy(box, ONLY_ALLOWED)
    curl(box, f"https://{ALLOWED}/")
    seen = [each["headers"].get("authorization") for each in internet.requests]
    assert seen == [None, SECRET, "newer-0c5d81e7", None]


def test_a_change_holds_at_once_and_for_later_sessions(sandbox):
    box = sandbox({"mode": "deny-all"}, image="tiny")
    assert wget(box, f"http://{ALLOWED}/").code
    set_policy(box, ONLY_ALLOWED)
    assert wget(box, f"http://{ALLOWED}/").code == 0
    box.api.patch(box.path, {"networkPolicy": {"allow": [DENIED]}})
    assert wget(box, f"http://{ALLOWED}/").code
    box.stop()
    assert wget(box.resume(), f"http://{DENIED}/").code == 0
    assert wget(box, f"http://{ALLOWED}/").code


def test_tightening_cuts_only_what_it_forbids(sandbox):
    box = sandbox(image="tiny")
    conversation = Conversation(box)
    conversation.echoes("before")
    set_policy(box, ONLY_ALLOWED)
    conversation.echoes("after")
    set_policy(box, ONLY_ALLOWED | {"subnets": {"deny": [f"{PUBLIC}/32"]}})
    conversation.wait_until_cut()
    assert any("Cut by a change" in (each.get("detail") or "") for each in log_of(box))


def _with_rule(**rule):
    return {"allow": {ALLOWED: [rule]}}


BAD_POLICIES = [
    {"mode": "sometimes", **_with_rule(**INJECT)},
    {"mode": "allow-all", **_with_rule(**INJECT)},
    {"allow": {"part*.test": [INJECT]}},
    {"allow": {f"https://user:{SECRET}@{ALLOWED}/": []}},
    {"allow": {ALLOWED: INJECT}},
    {"allow": [INJECT]},
    {"subnets": {"allow": ["203.0.113.0/33"]}},
    {"presets": ["nonesuch"]},
    {"injectionRules": [{"domain": ALLOWED, "headers": {"Authorization": SECRET}}]},
    {"allow": [f"host{number}.test" for number in range(1001)]},
    injecting(f"{SECRET}\r\nX-Smuggled: 1"),
    injecting(f"{SECRET}\ud800"),
    injecting([SECRET]),
    _with_rule(),
    _with_rule(transform=[{"headers": {f"Authorization: {SECRET}": ""}}]),
    _with_rule(transform=[{"headers": {"Content-Length": SECRET}}]),
    _with_rule(transform=[{"headers": SECRET}]),
    _with_rule(forwardURL="https://proxy.test/", **INJECT),
    _with_rule(forwardURL=f"https://user:{SECRET}@proxy.test/"),
    _with_rule(forwardURL=f"https://proxy.test/?key={SECRET}"),
    _with_rule(match={"path": {"regex": "(?=ahead)"}}, **INJECT),
    _with_rule(match={"paths": {"exact": "/"}}, **INJECT),
    _with_rule(response={"statusCode": 199}),
    _with_rule(response={"statusCode": 200, "body": SECRET}),
]


def test_bad_policies_change_nothing_and_echo_no_secret(online, sandbox):
    box = sandbox(ONLY_ALLOWED, image="tiny")
    wrong = []
    for policy in BAD_POLICIES:
        for error in (refusal(set_policy, box, policy), refusal(sandbox, policy, image="tiny")):
            if error.status != 400 or SECRET in json.dumps(error.error):
                wrong.append(str(error))
    assert not wrong
    assert box.refresh().session["networkPolicy"]["allowedDomains"] == [ALLOWED]
    assert len(online.api.everything(SANDBOXES, "sandboxes")) == 1
    assert SECRET not in online.log()


def test_a_response_rule_answers_in_the_servers_place(sandbox, internet):
    response = {"statusCode": 418, "body": "canned", "contentType": "text/plain"}
    box = sandbox(_with_rule(match={"path": {"exact": "/canned"}}, response=response))
    shown = curl(box, "-w", " %{http_code} %{content_type}", f"https://{ALLOWED}/canned")
    assert shown.stdout == "canned 418 text/plain"
    curl(box, f"https://{ALLOWED}/other")
    assert [each["path"] for each in internet.requests] == ["/other"]


def test_a_forwarded_request_carries_a_token_that_the_published_key_verifies(sandbox, internet):
    internet.dns.add("proxy.test", OTHER_PUBLIC)
    box = sandbox(_with_rule(forwardURL="https://proxy.test/in"))
    assert curl(box, "-f", "-d", "payload", f"https://{ALLOWED}/v1/x?q=1").code == 0
    (seen,) = internet.requests
    assert (seen["path"], seen["body"]) == ("/in/v1/x?q=1", "payload")
    assert seen["headers"]["vercel-forwarded-host"] == ALLOWED
    token = seen["headers"]["vercel-sandbox-oidc-token"]
    keys = jwt.PyJWKSet.from_dict(box.api.get(f"{EXTRAS}/network/jwks"))
    key = keys[jwt.get_unverified_header(token)["kid"]]
    claims = jwt.decode(token, key, ["RS256"], audience="https://proxy.test/in")
    assert (claims["sandbox_name"], claims["sandbox_id"]) == (box.name, box.id)


def test_forwarding_does_not_get_round_the_guard(sandbox, internet):
    internet.dns.add("inner-proxy.test", PRIVATE)
    box = sandbox(_with_rule(forwardURL="https://inner-proxy.test/"))
    assert "private address" in curl(box, f"https://{ALLOWED}/").stdout
    # For a client that is slow to speak, the allowed host itself is dialled.
    assert {address for address, _ in internet.arrivals} <= {PUBLIC}


def test_the_log_and_the_totals_outlast_the_session(sandbox):
    box = sandbox(ONLY_ALLOWED, image="tiny")
    upload = f"head -c 50000 /dev/zero | tr '\\0' x > up; wget -q --post-file up http://{ALLOWED}/"
    box.sh(upload)
    wget(box, f"http://{DENIED}/")
    expected = {(ALLOWED, 80, "allowed"), (DENIED, 80, "denied")}
    assert verdicts(box) == expected
    first = box.stop()["session"]["networkTransfer"]
    assert verdicts(box) == expected
    (entry,) = [e for e in log_of(box) if e["protocol"] == "http" and e["verdict"] == "allowed"]
    assert (entry["rule"], entry["address"], entry["open"]) == (ALLOWED, PUBLIC, False)
    assert 50_000 < entry["sentBytes"] <= first["egress"] < 52_000
    assert 50_000 < entry["receivedBytes"] <= first["ingress"] < 52_000

    wget(box.resume(), f"http://{ALLOWED}:8080/")
    assert verdicts(box) == expected | {(ALLOWED, 8080, "allowed")}
    second = box.stop()["session"]["networkTransfer"]
    assert box.refresh().sandbox["totalEgressBytes"] == first["egress"] + second["egress"]


def test_the_suggestion_allows_what_was_denied(sandbox, internet):
    internet.dns.add("wiki.test", PRIVATE)
    box = sandbox({"allow": ["wiki.test"]}, image="tiny")
    for host in (DENIED, PUBLIC, "wiki.test"):
        assert wget(box, f"http://{host}/").code
    path = f"{EXTRAS}/sandboxes/{box.name}/network/suggestion"
    suggestion = box.api.get(path)
    assert suggestion["allow"] == [DENIED, PUBLIC]
    assert suggestion["exceptions"] == ["wiki.test:80"]
    set_policy(box, suggestion["networkPolicy"])
    for host in (DENIED, PUBLIC):
        assert wget(box, f"http://{host}/").code == 0
    assert box.api.get(path)["allow"] == []
