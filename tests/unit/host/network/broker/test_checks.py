import pytest

from pinfold.host.network.broker import check_rule
from pinfold.model.egress.policy import Match, Matcher, PairMatcher, Reply, Rule
from pinfold.model.errors import InvalidRequestError

VALUE = "hush-hush"


def matching(**parts):
    return Rule(Match(**parts), headers={"A": VALUE})


def test_sound_rules_pass():
    check_rule(matching(path=Matcher("regex", r"^/v\d+/(chat|messages)$"), methods=("POST",)))
    check_rule(Rule(headers={"Host": "a.test:8443", "Authorization": f"Bearer {VALUE}"}))
    check_rule(Rule(forward_url="https://[::1]:8443/proxy"))
    check_rule(Rule(reply=Reply(200, {"A": "b"}, "{}", "application/json")))


@pytest.mark.parametrize(
    ("field", "rule"),
    [
        ("exactly one", Rule()),
        ("exactly one", Rule(headers={"A": VALUE}, reply=Reply(200))),
        ("transform.headers.A", Rule(headers={"A": f"{VALUE}\r\nB: c"})),
        ("transform.headers.A", Rule(headers={"A": VALUE * 1000})),
        ("transform.headers.a", Rule(headers={"A": VALUE, "a": VALUE})),
        ("transform.headers", Rule(headers={f"A: {VALUE}": ""})),
        ("transform.headers.Content-Length", Rule(headers={"Content-Length": VALUE})),
        ("transform.headers.Host", Rule(headers={"Host": f"{VALUE}/"})),
        ("forwardURL", Rule(forward_url=f"https://me:{VALUE}@a.test")),
        ("forwardURL", Rule(forward_url=f"https://a.test/?{VALUE}")),
        ("forwardURL", Rule(forward_url="https://a.test/#")),
        ("forwardURL", Rule(forward_url="https://a.test/\n")),
        ("forwardURL", Rule(forward_url=f"https://a.test:{VALUE}")),
        ("forwardURL", Rule(forward_url="ftp://a.test")),
        ("response.statusCode", Rule(reply=Reply(101))),
        ("response.contentType", Rule(reply=Reply(200, body="a"))),
        ("response.body", Rule(reply=Reply(205, body="a", content_type="text/plain"))),
        ("response.body", Rule(reply=Reply(200, body="\ud800", content_type="text/plain"))),
        ("response.headers.Connection", Rule(reply=Reply(200, {"Connection": "close"}))),
        ("match.method", matching(methods=("GET POST",))),
        ("match.path", matching(path=Matcher("exact", "v1"))),
        ("match.path.regex", matching(path=Matcher("regex", r"(a)\1"))),
        ("match.path.regex", matching(path=Matcher("regex", r"a{999}b{999}c{999}"))),
        (
            "match.headers[0].value.regex",
            matching(headers=(PairMatcher(value=Matcher("regex", f"({VALUE}")),)),
        ),
    ],
)
def test_a_bad_rule_names_its_field_and_no_value(field, rule):
    with pytest.raises(InvalidRequestError) as caught:
        check_rule(rule)
    assert field in caught.value.message
    assert VALUE not in caught.value.message
