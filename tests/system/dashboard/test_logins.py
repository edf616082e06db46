"""Sign-in codes, logins, and the dashboard's files."""

import shlex
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from pinfold.control.auth import logins
from pinfold.model.tokens import Caller
from tests.support.api import EXTRAS, SANDBOXES, Api, refusal

LOGINS, TOKENS = f"{EXTRAS}/logins", f"{EXTRAS}/tokens"


def login_of(server, api):
    return Api(server.url, api.post(LOGINS)["secret"])


def test_a_code_opens_one_login_and_nothing_else(server):
    code = Api(server.url, server.api.post(f"{LOGINS}/codes")["code"])
    assert refusal(code.get, SANDBOXES).status == 401
    assert login_of(server, code).get(f"{EXTRAS}/whoami")["token"]["operator"]
    assert "already used" in refusal(code.post, LOGINS).message


def test_a_code_expires(monkeypatch):
    codes = logins.Codes()
    code, expires_at = codes.issue(Caller(project="p", subject="s", expires_at=0))
    monkeypatch.setattr(logins, "now_ms", lambda: expires_at)
    assert codes.spend(code) is None


def test_a_login_has_its_tokens_scope_and_ends_with_it(server, box):
    made = server.api.post(TOKENS, {"sandbox": box.name, "readOnly": True})
    narrow = Api(server.url, made["secret"])
    unspent = Api(server.url, narrow.post(f"{LOGINS}/codes")["code"])
    login = login_of(server, narrow)
    token = login.get(f"{EXTRAS}/whoami")["token"]
    assert token["expiresAt"] - token["createdAt"] == 12 * 3_600_000
    assert login.get(box.path)["sandbox"]["name"] == box.name
    assert refusal(login.get, SANDBOXES).status == 403
    assert refusal(login.post, f"{box.session_path}/stop").status == 403
    for renewal in (LOGINS, f"{LOGINS}/codes"):
        assert "cannot renew" in refusal(login.post, renewal).message
    server.api.delete(f"{TOKENS}/{made['token']['id']}")
    assert refusal(login.get, box.path).status == 401
    assert refusal(unspent.post, LOGINS).status == 401


def test_a_token_made_with_a_login_outlives_it(server):
    login = login_of(server, server.api)
    made = login.post(TOKENS, {"expiration": 90 * 86_400_000})
    login.delete(f"{LOGINS}/current")
    assert refusal(login.get, SANDBOXES).status == 401
    assert Api(server.url, made["secret"]).get(f"{EXTRAS}/whoami")["token"] == made["token"]
    assert "is no login" in refusal(server.api.delete, f"{LOGINS}/current").message


def test_another_login_than_a_token_may_have_ends_its_oldest(server):
    api = Api(server.url, server.mint(readOnly=True))
    made = [login_of(server, api) for _ in range(logins.MAX_LOGINS + 1)]
    statuses = [each.http.get(SANDBOXES).status_code for each in made]
    assert statuses == [401] + [200] * logins.MAX_LOGINS


def test_a_login_is_refused_from_another_origin(server):
    login, port = login_of(server, server.api), urlsplit(server.url).port
    statuses = {
        origin: login.http.get(SANDBOXES, headers={"Origin": origin}).status_code
        for origin in (
            server.url,
            "null",
            f"http://127.0.0.1:{port + 1}",
            f"http://127.9.9.9:{port}",
        )
    }
    assert [*statuses.values()] == [200, 403, 403, 403]


def test_the_files_need_no_token_and_lead_to_nothing_else(server):
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        page = http.get("/", follow_redirects=True)
        assert page.url.path == "/ui/"
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert "unsafe" not in page.headers["content-security-policy"]
        assert http.get("/ui/", headers={"If-None-Match": page.headers["etag"]}).status_code == 304
        for path in ("%2e%2e/pages.py", "%2e%2e/v2/sandboxes", "/etc/passwd"):
            assert http.get(f"/ui/{path}").status_code == 404


def test_the_code_stays_out_of_the_browsers_arguments(server, tmp_path, monkeypatch):
    record = tmp_path / "argument"
    script = f"import sys; open({str(record)!r}, 'w').write(sys.argv[1])"
    browser = f"{shlex.join([sys.executable, '-c', script])} %s"
    monkeypatch.setitem(server.env, "BROWSER", browser)
    monkeypatch.setitem(server.env, "XDG_CACHE_HOME", str(tmp_path))
    link = server.cli("ui").stdout.strip()
    page = Path(unquote(urlsplit(record.read_text()).path))
    assert link in page.read_text()
    assert page.stat().st_mode & 0o077 == 0
    assert link.partition("=")[2] not in record.read_text()
