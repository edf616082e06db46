"""Who gets a secret, and the ways a client might get one that it should not."""

import jwt
import pytest

from pinfold.host.network.broker import new_authority, public_jwks
from pinfold.model.egress.policy import Match, Matcher, PairMatcher, Reply, Rule
from tests.support.upstreams import Upstream, server_context
from tests.unit.host.network.broker.rig import BEARER, HOST, INJECT, SIGNING_KEY

pytestmark = pytest.mark.anyio

UNDER_V1 = Match(Matcher("starts_with", "/v1/"))


def inject(match):
    return Rule(match, headers=INJECT.headers)


async def test_the_first_matching_rule_wins(start):
    pair = PairMatcher(Matcher("exact", "X-Team"), Matcher("regex", "b.ue"))
    rules = [
        Rule(Match(methods=("PUT", "PATCH")), headers={"X-Rule": "1"}),
        Rule(Match(query=(PairMatcher(value=Matcher("exact", "a b")),)), headers={"X-Rule": "2"}),
        Rule(Match(Matcher("regex", "mid"), headers=(pair,)), headers={"X-Rule": "3"}),
    ]
    rig = await start(rules=rules)
    await rig.ask("PATCH /?q=a+b")
    await rig.ask("GET /?q=x&q=a%20b")
    await rig.ask("GET /amidst", "x-team: red", "X-TEAM: dark blue")
    await rig.ask("GET /amidst", "x-team: BLUE")
    await rig.ask("GET /amidst", "x-team: blue", "Connection: x-team")
    await rig.ask("GET /a/../b")
    assert [call.header("x-rule") for call in rig.calls] == ["1", "2", "3", None, None, None]
    assert rig.calls[-1].target == "/a/../b"


async def test_what_was_matched_is_what_is_sent(start):
    rig = await start(rules=[inject(UNDER_V1)])
    await rig.ask("GET /admin/%2e%2E/%761/./a%2fb?q=/../")
    assert (rig.calls[0].target, rig.calls[0].all("authorization")) == (
        "/v1/a%2Fb?q=/../",
        [BEARER],
    )


async def test_no_spelling_of_another_path_gets_the_secret(start):
    tails = r"../a %2e%2e/a ..%2fa ..\a ..%5ca ..;/a /../a %252e%252e/a %c0%ae%c0%ae/a ..%20/a"
    tails += " %ef%bc%8e%ef%bc%8e/a a%00 a%3f a%zz"
    rig = await start(rules=[inject(UNDER_V1)])
    for tail in tails.split():
        await rig.ask(f"GET /v1/{tail}")
    await rig.ask("GET /v1%2fa")
    output = await rig.ask("GET /v1/a", "X-Original-URL: /admin")
    assert b"no credentials were added, because the path is ambiguous" in output
    assert [call.all("authorization") for call in rig.calls] == [[]] * (len(tails.split()) + 2)


async def test_ambiguity_does_not_fall_through_to_a_broader_rule(start):
    deny = Rule(Match(Matcher("exact", "/a:drop")), reply=Reply(403))
    rig = await start(rules=[deny, INJECT])
    for path in ("//a:drop", "/a:drop;x", "/a%3Adrop"):
        assert (await rig.ask(f"GET {path}")).startswith(b"HTTP/1.1 400")
    assert not rig.dialled
    rig = await start(rules=[Rule(UNDER_V1, headers={"X-Key": "weak"}), INJECT])
    await rig.ask("GET /v1//a")
    assert not rig.calls[0].all("authorization")


async def test_a_method_override_does_not_get_round_a_matcher(start):
    rig = await start(rules=[inject(Match(methods=("POST",)))])
    for name in ("X-HTTP-Method-Override", "X-HTTP-Method", "x_method_override"):
        await rig.ask("POST /", f"{name}: DELETE")
    await rig.ask("POST /?%5Fmethod=delete")
    await rig.ask("DELETE /", "X-HTTP-Method-Override: POST")
    await rig.ask("POST /")
    assert [call.header("authorization") for call in rig.calls] == [None] * 5 + [BEARER]


async def test_a_client_cannot_strip_shadow_or_reroute_an_added_header(start, back):
    rig = await start(rules=[Rule(headers={"X-Api-Key": "brokered"})], back=back)
    await rig.ask("GET /", "Connection: x-api-key, host", "X_Api_Key: mine", "X-Forwarded-Host: b")
    seen = [header for header in rig.calls[0].headers if header[0] != "accept-encoding"]
    assert seen == [("host", rig.authority), ("x-api-key", "brokered")]


async def test_a_rule_may_set_the_host_header(start, back):
    rig = await start(rules=[Rule(headers={"Host": "inner.test"})], back=back)
    assert (await rig.client().get("/")).json()["headers"]["host"] == "inner.test"
    assert rig.dialled == [(HOST, rig.port)]


@pytest.mark.parametrize(
    "context",
    [server_context("other.test"), server_context(HOST, authority=new_authority("stranger"))],
    ids=["name", "issuer"],
)
async def test_a_server_that_does_not_verify_gets_nothing(start, context):
    rig = await start(upstream=Upstream(context=context))
    response = await rig.client().get("/")
    assert (response.status_code, rig.calls) == (502, [])
    assert "did not verify" in response.text


async def test_no_secret_goes_over_plain_http(start):
    rig = await start(tls=False)
    response = await rig.client().get("/")
    assert (response.status_code, rig.dialled) == (403, [])
    assert "use https://" in response.text


async def test_a_refused_dial_is_explained(start, front):
    async def refuse(host, port):
        raise OSError("it is a private address")

    rig = await start()
    rig.dial = refuse
    response = await rig.client(front).get("/")
    assert response.status_code == 502
    assert "it is a private address" in response.text


async def test_a_response_rule_answers_without_dialling(start, front):
    reply = Reply(418, {"X-Why": "policy"}, "théière", "text/plain; charset=utf-8")
    rig = await start(rules=[Rule(reply=reply)])
    client = rig.client(front)
    response = await client.post("/", content=bytes(100_000))
    assert (response.status_code, response.text) == (418, "théière")
    assert response.headers["x-why"] == "policy"
    assert (await client.head("/")).content == b""
    assert (rig.dialled, len(rig.serving)) == ([], 1)


async def test_forwarding_names_the_origin_and_the_sandbox(start, back):
    url = f"https://{HOST}:9/proxy/"
    rig = await start(rules=[Rule(forward_url=url)], back=back)
    forged = ("Vercel-Forwarded-Host: bank.test", "vercel_sandbox_name: other")
    output = await rig.ask("GET /../a?q=1", *forged)
    [call] = rig.calls
    assert (rig.dialled, call.target) == ([(HOST, 9)], "/proxy/a?q=1")
    *added, (_, token) = [header for header in call.headers if header[0].startswith("vercel")]
    assert added == [
        ("vercel-forwarded-host", HOST),
        ("vercel-forwarded-scheme", "https"),
        ("vercel-forwarded-port", str(rig.port)),
        ("vercel-forwarded-path", "/a?q=1"),
    ]
    key = jwt.PyJWKSet.from_dict(public_jwks(SIGNING_KEY))[jwt.get_unverified_header(token)["kid"]]
    claims = jwt.decode(token, key, ["RS256"], audience=url, options={"require": ["exp", "iat"]})
    assert claims["sandbox_name"] == "tests"
    assert token.encode() not in output
    assert (await rig.ask("GET /..%2fa")).startswith(b"HTTP/1.1 400")
