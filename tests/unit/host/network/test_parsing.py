import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.host.network import protocol
from pinfold.host.network.gateway.greeting import Greeting, read_greeting
from pinfold.host.network.patterns import matches, normalise_domain, normalise_exception
from pinfold.host.network.settings import SessionNetwork
from pinfold.model.egress.policy import Domain, Match, Matcher, PairMatcher, Policy, Reply, Rule
from pinfold.model.errors import InvalidRequestError
from tests.support.standin import client_hello, in_records

HELLO = client_hello("app.test")
names = st.from_regex(r"([a-z0-9]{1,20}\.){1,3}test", fullmatch=True)


def vector(length_bytes, data):
    return len(data).to_bytes(length_bytes) + data


def hello_with(*extensions):
    body = b"\3\3" + bytes(33) + vector(2, b"\x13\1") + b"\1\0" + vector(2, b"".join(extensions))
    return b"\x16\3\1" + vector(2, b"\1" + vector(3, body))


def sni(*listed):
    return b"\0\0" + vector(2, vector(2, b"".join(b"\0" + vector(2, name) for name in listed)))


@given(names, st.integers(4, 600), st.data())
def test_a_client_hello_reads_the_same_however_it_is_split(name, record_bytes, data):
    hello = in_records(client_hello(name), record_bytes)
    assert read_greeting(hello) == Greeting("tls", name)
    assert not read_greeting(hello[: data.draw(st.integers(0, len(hello) - 1))]).whole


@given(st.lists(st.tuples(st.integers(2, len(HELLO) - 1), st.binary(max_size=2)), max_size=4))
def test_a_mangled_client_hello_never_passes_as_another_protocol(changes):
    hello = bytearray(HELLO)
    for at, replacement in changes:
        hello[at : at + 1] = replacement
    greeting = read_greeting(bytes(hello))
    assert greeting.kind in ("tls", "bad-tls")
    assert not greeting.name or greeting.name.encode() in hello.lower()


@given(st.binary(max_size=40), st.binary(max_size=40))
def test_more_bytes_never_make_an_opaque_stream_readable(start, more):
    if read_greeting(start).kind == "opaque":
        for tail in (more, more + b" / HTTP/1.1\r\n", HELLO[len(start) :]):
            assert read_greeting(start + tail).kind == "opaque"


@pytest.mark.parametrize(
    "extensions",
    [
        [sni(b"app.test"), sni(b"evil.test")],
        [sni(b"app.test", b"evil.test")],
        [sni(b"evil.test\0.app.test")],
        [sni(b"::1%evil.test")],
        [sni(b"")],
    ],
)
def test_an_ambiguous_name_is_not_a_name(extensions):
    assert read_greeting(hello_with(sni(b"App.Test."))) == Greeting("tls", "app.test")
    assert read_greeting(hello_with(*extensions)) == Greeting("bad-tls")


@pytest.mark.parametrize(
    ("pattern", "covered", "others"),
    [
        ("a.com", ["a.com"], ["x.a.com", "xa.com", "a.com.x", "com"]),
        ("*.a.com", ["x.a.com", "y.x.a.com"], ["a.com", "xa.com"]),
        ("x.*.com", ["x.a.com"], ["x.com", "x.a.b.com", "y.x.a.com"]),
        ("*", ["com", "x.a.com"], []),
    ],
)
def test_wildcards(pattern, covered, others):
    assert [name for name in covered + others if matches(pattern, name)] == covered


def test_written_forms_are_normalised():
    assert normalise_domain("*.Bücher.Example.") == "*.xn--bcher-kva.example"
    assert normalise_domain("*") == "*"
    for text, normal in {
        "Mirror.Corp:443": "mirror.corp:443",
        "10.1.2.3/8": "10.0.0.0/8",
        "10.1.2.3:80": "10.1.2.3/32:80",
        "[FD00::1]:80": "[fd00::1/128]:80",
    }.items():
        assert normalise_exception(text) == normal
        assert normalise_exception(normal) == normal


@pytest.mark.parametrize(
    "text",
    ["", "a*.com", "https://a.com", "a.com:443", "10.0.0.1", "127.1", "a..com", "a b", "ß.de"],
)
def test_bad_domains(text):
    with pytest.raises(InvalidRequestError):
        normalise_domain(text)


@pytest.mark.parametrize("text", ["mirror.corp", "a.com:0", "a.com:70000", "*:443", "10.0.0.0/33"])
def test_bad_exceptions(text):
    with pytest.raises(InvalidRequestError):
        normalise_exception(text)


def test_settings_cross_the_control_connection_whole():
    pair = PairMatcher(Matcher("exact", "k"), None)
    match = Match(Matcher("regex", "^/"), ("GET",), (pair,), (pair,))
    rules = Rule(match, headers={"a": "b"}), Rule(reply=Reply(204)), Rule(Match(), forward_url="u")
    policy = Policy("custom", (Domain("a.com", rules),), ("10.0.0.0/8",), ("::/0",))
    settings = SessionNetwork(policy, "certificate", "key", {"claim": "value"}, "signer")
    assert protocol.decode(SessionNetwork, json.loads(protocol.encode(settings))) == settings
