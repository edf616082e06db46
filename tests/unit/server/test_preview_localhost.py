"""Each rule by which a preview's traffic is translated, and what it leaves alone."""

import json
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.server.previews.localhost import Localhost
from pinfold.server.previews.sent_urls import MAX_URLS, SentUrls

LOOPBACK, WILDCARD = "http://127.84.12.201:7466", "https://abc.previews.test"
PLAIN_WILDCARD = "http://abc.previews.test"
HTML, JSON = {"Content-Type": "text/html; charset=utf-8"}, {"Content-Type": "application/json"}
SCRIPT = {"Content-Type": "application/javascript; charset=utf-8"}


def raw(headers):
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def readable(headers):
    assert len({name for name, _ in headers}) == len(headers)
    return {name.decode(): value.decode() for name, value in headers}


def inward(headers, origin=WILDCARD, port=3000):
    request = raw({"Host": origin.partition("//")[2], **headers})
    return readable(Localhost(origin, port, request, SentUrls()).request_headers())


def outward(name, value, origin=WILDCARD, port=3000, request=None):
    localhost = Localhost(origin, port, raw(request or {}), SentUrls())
    return readable(localhost.response_headers(raw({name: value})))[name]


def body(headers, *pieces):
    links = Localhost(WILDCARD, 3000, [], SentUrls()).links(raw(headers))
    return (
        links and (b"".join(links.feed(each.encode()) for each in pieces) + links.finish()).decode()
    )


@pytest.mark.parametrize("origin", [LOOPBACK, WILDCARD, f"{WILDCARD}:8443"])
def test_a_request_from_the_previews_own_page_comes_from_localhost(origin):
    own = {"Origin": origin, "Referer": f"{origin}/a?b", "Destination": f"{origin}/c"}
    assert inward({**own, "Cookie": "a=1", "Sec-Fetch-Site": "same-origin"}, origin) == {
        "Host": "localhost:3000",
        "Origin": "http://localhost:3000",
        "Referer": "http://localhost:3000/a?b",
        "Destination": "http://localhost:3000/c",
        "Cookie": "a=1",
        "Sec-Fetch-Site": "same-origin",
        "X-Pinfold-Preview-Origin": origin,
    }


@pytest.mark.parametrize(
    "foreign",
    [
        "null",
        "",
        "https://other.test",
        "https://xyz.previews.test",
        "https://previews.test",
        "http://abc.previews.test",
        "https://abc.previews.test:8443",
        "https://abc.previews.test.other.test",
        "https://abc.previews.test@other.test",
        "https://other.test/https://abc.previews.test/",
        "http://127.0.0.1:7466",
        "http://localhost:30001",
        "http://localhost",
    ],
)
def test_another_origin_stays_as_it_is(foreign):
    seen = inward({"Origin": foreign, "Referer": foreign})
    assert (seen["Origin"], seen["Referer"]) == (foreign, foreign)


def test_a_port_that_begins_like_the_previews_is_another_origin():
    assert inward({"Origin": f"{LOOPBACK}1"}, LOOPBACK)["Origin"] == f"{LOOPBACK}1"


@pytest.mark.parametrize("name", ["localhost", "LOCALHOST", "127.0.0.1", "[::1]", "0.0.0.0"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_page_that_really_is_at_the_apps_address_looks_foreign(scheme, name):
    page = f"{scheme}://{name}:3000"
    seen = inward({"Origin": page, "Referer": f"{page}/a"})
    assert (seen["Origin"], seen["Referer"]) == (
        "http://foreign.invalid",
        "http://foreign.invalid/a",
    )


def test_a_page_at_another_port_of_localhost_does_not_share_the_hosts_name():
    assert inward({"Origin": "http://localhost:5173"})["Host"] == "127.0.0.1:3000"
    assert inward({"Origin": "http://127.0.0.1:5173"})["Host"] == "localhost:3000"


def test_port_80_is_left_out_as_a_browser_would():
    seen = inward({"Origin": WILDCARD}, port=80)
    assert (seen["Host"], seen["Origin"]) == ("localhost", "http://localhost")
    assert inward({"Origin": "http://localhost"}, port=80)["Origin"] == "http://foreign.invalid"
    for location in ("http://localhost/a", "http://localhost:80/a"):
        assert outward("Location", location, port=80) == f"{WILDCARD}/a"
    assert outward("Location", "http://localhost:81/a", port=80) == "http://localhost:81/a"


def test_no_other_header_says_where_the_request_went():
    names = "Forwarded X-Forwarded-Host X_Forwarded_Host X-Forwarded-Port X-Forwarded-Proto "
    names += "X-Forwarded-Scheme X-Forwarded-Ssl X-Pinfold-Preview-Origin"
    assert inward({**dict.fromkeys(names.split(), "other.test"), "X-Forwarded-For": "::1"}) == {
        "Host": "localhost:3000",
        "X-Forwarded-For": "::1",
        "X-Pinfold-Preview-Origin": WILDCARD,
    }


def test_only_what_may_have_links_is_asked_for_uncompressed():
    def asked(**more):
        return inward({"Accept-Encoding": "gzip, br", **more})["Accept-Encoding"]

    assert [asked(), asked(**{"Sec-Fetch-Dest": "document"})] == ["identity"] * 2
    assert asked(**{"Sec-Fetch-Dest": "script"}) == "gzip"
    assert asked(**{"Sec-Fetch-Dest": "style"}) == "gzip, br"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Location", "http://localhost:3000/a?b#c", f"{WILDCARD}/a?b#c"),
        ("Location", "https://localhost:3000", WILDCARD),
        ("Location", "//127.0.0.1:3000/a", f"{WILDCARD}/a"),
        ("Location", "http://0.0.0.0:3000?a", f"{WILDCARD}?a"),
        ("Refresh", "0; URL=http://[::1]:3000/a", f"0; URL={WILDCARD}/a"),
        ("Link", "<http://localhost:3000/a>; rel=next", f"<{WILDCARD}/a>; rel=next"),
        ("X-Action-Redirect", "http://localhost:3000/a;push", f"{WILDCARD}/a;push"),
        (
            "Content-Security-Policy",
            "connect-src ws://localhost:3000 http://localhost:3000;",
            f"connect-src wss://abc.previews.test {WILDCARD};",
        ),
    ],
)
def test_a_header_that_leads_to_the_app_leads_to_the_preview(name, value, expected):
    assert outward(name, value) == expected


@pytest.mark.parametrize(
    "location",
    [
        "/a",
        "http://localhost:30001/",
        "http://localhost:3000@other.test/",
        "http://localhost.other.test:3000/",
        "https://login.test/?url=http://localhost:3000/back",
    ],
)
def test_a_redirect_to_anywhere_else_stays_as_it_is(location):
    assert outward("Location", location) == location


def test_a_page_at_the_apps_address_may_read_only_what_the_app_gives_to_strangers():
    def allowed(answer, page="http://localhost:3000"):
        return outward("Access-Control-Allow-Origin", answer, request={"Origin": page})

    assert allowed("http://localhost:3000") == WILDCARD
    assert allowed("http://foreign.invalid") == "http://localhost:3000"
    assert allowed("http://foreign.invalid", "https://other.test") == "http://foreign.invalid"
    assert allowed("*") == "*"


@pytest.mark.parametrize(
    ("origin", "cookie", "expected"),
    [
        (LOOPBACK, "a=1; Domain=localhost; Path=/", "a=1; Path=/"),
        (LOOPBACK, "a=1;domain = .LOCALHOST", "a=1"),
        (LOOPBACK, "a=1; Domain=127.0.0.1", "a=1"),
        (LOOPBACK, "a=1; Domain=other.test", None),
        (LOOPBACK, "domain=localhost; Expires=Fri, 01 Jan 2100 00:00:00 GMT", None),
        (LOOPBACK, 'next="http://localhost:3000/"', None),
        (LOOPBACK, "a=1; Secure; HttpOnly; SameSite=Strict", "a=1; HttpOnly; SameSite=Strict"),
        (LOOPBACK, "a=1; Secure; SameSite=None", None),
        (LOOPBACK, "__Host-a=1; Secure; Path=/", None),
        (PLAIN_WILDCARD, "a=1; Secure; SameSite=None; Partitioned", "a=1"),
        (WILDCARD, "a=1; Domain=localhost", "a=1; Secure"),
        (WILDCARD, "a=1; secure; SameSite=None", None),
    ],
)
def test_a_cookie_for_localhost_is_one_for_the_preview(origin, cookie, expected):
    assert outward("Set-Cookie", cookie, origin) == (expected or cookie)


PAGE = (
    """<a href="http://localhost:3000/a">Open http://localhost:3000/a</a>"""
    """<img src="http://localhost:30001/"><script>new WebSocket('ws://localhost:3000');"""
    r"""go({"root":"http:\/\/localhost:3000","text":"say \"http://localhost:3000/\""})</script>"""
    '"http://127.0.0.1:3000'
)
MOVED_PAGE = (
    f"""<a href="{WILDCARD}/a">Open http://localhost:3000/a</a>"""
    """<img src="http://localhost:30001/"><script>new WebSocket('wss://abc.previews.test');"""
    rf"""go({{"root":"{WILDCARD}","text":"say \"http://localhost:3000/\""}})</script>"""
    f'"{WILDCARD}'
)


@given(st.lists(st.integers(0, len(PAGE)), max_size=40).map(sorted))
def test_a_pages_links_lead_to_the_preview_however_it_is_cut(cuts):
    pieces = [PAGE[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert body(HTML, *pieces) == body(HTML, *PAGE) == MOVED_PAGE


def test_in_json_only_a_string_that_is_a_link_changes():
    text = """["http://localhost:3000/?page=2", "http://localhost:3000", "a 'http://localhost:3000/'"]"""
    assert (
        body(JSON, text) == body(JSON, *text) == text.replace("http://localhost:3000", WILDCARD, 1)
    )


@pytest.mark.parametrize("url", ["http://127.0.0.1:3000/a", "http://0.0.0.0:3000/a"])
def test_in_json_a_host_that_the_app_was_not_told_of_is_data(url):
    assert body(JSON, json.dumps([url])) == json.dumps([url])


def as_php(value):
    return json.dumps(value).replace("/", r"\/")


@pytest.mark.parametrize("send", [json.dumps, as_php, urlencode])
@pytest.mark.parametrize("answer", [json.dumps, as_php])
@pytest.mark.parametrize("path", ["/", "/hook?a=1&b=é", "/a/long/one" * 30])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_url_that_a_visitor_sent_comes_back_as_it_is(send, answer, path, size):
    def cut(text):
        return [text[at : at + size].encode() for at in range(0, len(text), size)]

    def read_back(origin):
        links = Localhost(origin, 3000, [], sent).links(raw(JSON))
        text = answer([stored, "http://localhost:3000/hook/2"])
        return json.loads(b"".join(map(links.feed, cut(text))) + links.finish())

    sent, stored = SentUrls(), f"http://localhost:3000{path}"
    storing = Localhost(WILDCARD, 3000, [], sent)
    for piece in (*cut(send({"url": stored})), b"\n"):
        storing.note_sent(piece)
    assert read_back(WILDCARD) == [stored, f"{WILDCARD}/hook/2"]
    assert read_back(LOOPBACK)[0] == LOOPBACK + path


def test_only_the_latest_sent_urls_are_kept():
    sent = SentUrls()
    for number in range(MAX_URLS + 1):
        sent.add(b"preview", b"/%d" % number)
    assert (sent.has(b"preview", b"/0"), sent.has(b"preview", b"/1")) == (False, True)


def test_a_value_that_a_form_sends_back_stays_as_it_is():
    form = """<form action="%s/"><input name="hook" value="http://localhost:3000/hook">"""
    page = form % "http://localhost:3000"
    assert body(HTML, page) == body(HTML, *page) == form % WILDCARD


@pytest.mark.parametrize("hostname", ["0.0.0.0", "localhost", "%3A%3A"])
def test_in_a_script_only_webpacks_socket_at_the_apps_port_changes(hostname):
    query = f"?protocol=ws%3A&hostname={hostname}&port=3000"
    script = (
        rf'eval("var q = \"QUERY&pathname=x\""); load("index.js{query}&pathname=x");'
        f'f("{query}1&pathname=x", "http://localhost:3000/")'
    )
    sent = script.replace("QUERY", query)
    moved = script.replace("QUERY", "?protocol=auto%3A&hostname=0.0.0.0&port=0")
    assert body(SCRIPT, sent) == body(SCRIPT, *sent) == moved


@pytest.mark.parametrize("piece", [b'data: "a"\n\n', b'["a"', b'{"text": "Yes'])
def test_what_cannot_begin_a_link_is_not_held_back(piece):
    links = Localhost(WILDCARD, 3000, [], SentUrls()).links(
        raw({"Content-Type": "text/event-stream"})
    )
    assert links.feed(piece) == piece


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Content-Type": "text/plain"},
        SCRIPT | {"Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"},
        SCRIPT | {"Content-Encoding": "br"},
        JSON | {"Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"},
        HTML | {"Content-Disposition": "attachment"},
        HTML | {"Content-Range": "bytes 0-9/20"},
        HTML | {"Content-Encoding": "gzip"},
        HTML | {"Cache-Control": "private, no-transform"},
        HTML | {"Vary": "RSC, Next-Router-State-Tree", "vary": "Accept-Encoding"},
    ],
)
def test_a_file_and_every_other_kind_of_body_is_left_alone(headers):
    assert body(headers, PAGE) is None
