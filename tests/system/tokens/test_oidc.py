import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.control.auth.logins import MAX_CODES, MAX_LOGINS
from pinfold.control.auth.oidc_keys import FETCHES_PER_MINUTE
from pinfold.control.settings import load_settings
from pinfold.model.errors import InvalidRequestError
from tests.support.api import SANDBOXES, Api, refusal
from tests.support.server import eventually
from tests.system.tokens.issuer import AUDIENCE, new_key
from tests.system.tokens.world import LOGINS, TOKENS, WHOAMI

GITHUB = "https://token.actions.githubusercontent.com"
HOUR_MS = 3_600_000


@pytest.fixture(scope="module")
def whoami(guarded):
    def ask(token):
        return guarded.api.request("GET", WHOAMI, headers={"Authorization": f"Bearer {token}"})

    return lambda token: ask(token).json()["token"]


def test_the_first_rule_that_the_claims_meet_gives_the_scope(guarded, issuers, whoami):
    def scope(**claims):
        found = whoami(issuers["steady"].token(**claims))
        return found["project"], found["readOnly"], found["operator"]

    assert scope() == ("ci-acme/web", False, False)
    assert scope(repository="acme/api", ref="refs/tags/v1") == ("ci-acme/api", False, False)
    assert scope(aud=["another", AUDIENCE]) == ("ci-acme/web", False, False)
    assert scope(ref="refs/pull/1/merge") == ("default", True, False)
    assert scope(repository=None, groups=["staff", "deployers"]) == ("deploy", False, False)
    job = Api(guarded.url, issuers["steady"].token())
    assert job.drive("cache")["projectId"] == "ci-acme/web"
    assert job.get(SANDBOXES)["sandboxes"] == []


@pytest.mark.parametrize(
    "change",
    [
        {"aud": "https://another.test"},
        {"aud": None},
        {"exp": None},
        {"exp": "soon"},
        {"exp": float("inf")},
        {"exp": int(time.time()) - 5},
        {"nbf": int(time.time()) + 86400},
        {"sub": None},
        {"iss": "http://127.0.0.1:1"},
        {"repository": "acme-impostor/web"},
        {"repository": None},
        {"repository": {"acme/web": 1}},
        {"repository": "acme/not a project"},
        {"repository": "acme/api", "ref": "refs/heads/main2"},
        {"algorithm": "none"},
        {"algorithm": "HS256", "key": "k" * 32},
        {"algorithm": "ES256", "key": new_key("ES256")},
    ],
    ids=lambda change: "-".join(change),
)
def test_a_token_that_is_off_in_any_way_is_refused(issuers, whoami, change):
    assert refusal(whoami, issuers["steady"].token(**change)).status == 401


@pytest.mark.slow
def test_a_subjects_logins_in_one_project_end_none_in_another(guarded, issuers, whoami):
    mine, theirs = (
        Api(guarded.url, issuers["steady"].token(**claims))
        for claims in ({}, {"ref": "refs/pull/1/merge"})
    )
    login = mine.post(LOGINS)["secret"]
    for _ in range(MAX_LOGINS):
        theirs.post(LOGINS)
    assert whoami(login)["project"] == "ci-acme/web"
    for _ in range(MAX_CODES):
        theirs.post(f"{LOGINS}/codes")
    assert mine.post(f"{LOGINS}/codes")["code"]


def test_one_issuer_cannot_speak_for_another(issuers, whoami):
    assert refusal(whoami, issuers["rotating"].token(iss=issuers["steady"].url)).status == 401
    assert refusal(whoami, issuers["flooded"].token(ref="x", groups="deployers")).status == 401


def test_keys_are_cached_and_follow_a_rotation(issuers, whoami):
    issuer = issuers["rotating"]
    old = issuer.token()
    assert [whoami(old)["project"] for _ in range(3)] == ["ci-acme/web"] * 3
    assert issuer.fetches == 1
    issuer.rotate("second", "ES256")
    assert whoami(issuer.token())["project"] == "ci-acme/web"
    assert refusal(whoami, old).status == 401


def test_unknown_keys_cannot_make_the_server_flood_an_issuer(issuers, whoami):
    issuer = issuers["flooded"]
    for number in range(30):
        assert refusal(whoami, issuer.token(key_id=f"guess-{number}")).status == 401
    assert issuer.fetches <= 2 * FETCHES_PER_MINUTE
    assert whoami(issuer.token())


def test_an_issuer_that_hangs_holds_up_only_its_own_tokens(guarded, issuers, whoami):
    issuer = issuers["silent"]
    issuer.answering.clear()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(whoami, issuer.token())
        eventually(lambda: issuer.fetches)
        assert whoami(guarded.token)["operator"]
        assert not waiting.done()
        issuer.answering.set()
        assert waiting.result()["project"] == "ci-acme/web"


def test_keys_from_a_doubtful_discovery_are_not_used(guarded, issuers, whoami):
    issuer = issuers["impostor"]
    genuine = issuer.discovery
    for change, complaint in (
        ({"issuer": "https://another.test"}, "it calls itself"),
        ({"jwks_uri": "file:///keys"}, "not an https URL"),
    ):
        issuer.discovery = genuine | change
        assert refusal(whoami, issuer.token()).status == 503
        assert complaint in guarded.log()
    issuer.discovery = genuine
    assert whoami(issuer.token())


def test_only_a_rule_that_says_so_lets_a_job_make_a_token_that_outlasts_its_own(guarded, issuers):
    plain = Api(guarded.url, issuers["steady"].token())
    assert refusal(plain.post, TOKENS, {"expiration": HOUR_MS}).status == 403
    deployer = Api(guarded.url, issuers["steady"].token(repository=None, groups="deployers"))
    assert refusal(deployer.post, TOKENS, {"expiration": 3 * HOUR_MS}).status == 403
    made = deployer.post(TOKENS, {})["token"]
    assert made["expiresAt"] - made["createdAt"] == 2 * HOUR_MS
    assert made["createdBy"] == "oidc:repo:acme/web:ref:refs/heads/main"


def load_rule(home, issuer, rest):
    text = f'[[oidc]]\nissuer = "{issuer}"\naudience = "a"\nproject = "ci"\n{rest}\n'
    (home / "config.toml").write_text(text)
    return load_settings(home).oidc[0]


@pytest.mark.parametrize(
    ("issuer", "rest", "complaint"),
    [
        ("https://id.test", "", "anyone's would do"),
        ("https://id.test", 'claims.aud = "a"', "anyone's would do"),
        ("https://id.test", 'claims.sub = "*"', "may come only last"),
        ("https://id.test", 'claims.sub = "acme*"', "may come only last"),
        ("https://id.test", "claims.sub = []", "needs a value"),
        ("https://id.test", 'claim.sub = "a"', "Did you mean oidc.0.claims"),
        ("http://id.test", 'claims.sub = "a"', "https URL"),
        (GITHUB, 'claims.ref = "refs/heads/main"', "anyone's repository"),
        (GITHUB, 'claims.sub = ["repo:acme/*", "repo:*"]', "anyone's repository"),
    ],
)
def test_a_rule_that_would_let_strangers_in_is_refused(tmp_path, issuer, rest, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        load_rule(tmp_path, issuer, rest)


def test_a_rule_for_github_names_an_owner(tmp_path):
    rule = load_rule(tmp_path, GITHUB, "claims.repository_owner_id = 123")
    assert rule.claims == {"repository_owner_id": ("123",)}
