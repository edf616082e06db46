"""From options to what is sent."""

import json

import pytest

from pinfold import PinfoldError
from pinfold.cli.options.network import parse_allowed, parse_policy
from pinfold.cli.options.sandbox import parse_source
from pinfold.cli.options.secrets import parse_secrets
from pinfold.cli.output.hints import allow_flag, refused_hosts
from pinfold.model.egress.git import basic_authorization
from pinfold.sdk.network.egress import NetworkSuggestion
from pinfold.sdk.network.policy import policy_body

KEY = "s3cret-value"
DENIED = {"deny": ["10.0.0.0/8"]}


def sent(mode=None, allow=None, deny=None, file=None):
    return policy_body(parse_policy(mode, allow, deny, file), [])


def refusal(function, *arguments, **options):
    with pytest.raises(PinfoldError) as caught:
        function(*arguments, **options)
    assert KEY not in caught.value.message
    return caught.value.message


def test_options_add_up():
    assert sent() is None
    assert sent(allow=["pypi,*.a.test, 10.1.0.0/16", "::1,intranet.,npm"]) == {
        "allow": {"*.a.test": [], "intranet": []},
        "subnets": {"allow": ["10.1.0.0/16", "::1"]},
        "presets": ["pypi", "npm"],
    }
    assert sent(allow=[""]) == sent("deny-all") == {"mode": "deny-all"}
    assert sent("deny-all", ["a.test"]) == {"allow": {"a.test": []}}
    assert sent("allow-all", deny=DENIED["deny"]) == {"allow": {"*": []}, "subnets": DENIED}
    assert sent(deny=DENIED["deny"]) == {"subnets": DENIED, "merge": True}


def test_mistakes_in_options():
    assert "Did you mean pypi?" in refusal(sent, allow=["pipy"])
    assert "no scheme" in refusal(sent, allow=[f"https://{KEY}@a.test"])
    assert "CIDRs" in refusal(sent, deny=["a.test"])
    assert "need --git" in refusal(parse_source, None, "main", None, None)
    url = f"https://me:{KEY}@forge.test/app"
    assert "PINFOLD_GIT_PASSWORD" in refusal(parse_source, url, None, None, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_policy_file_reads_the_same_from_any_editor(tmp_path, encoding):
    policy = {"allow": {"a.test": [{"forwardURL": "https://proxy.test"}]}, "subnets": DENIED}
    (tmp_path / "p").write_text(json.dumps(policy, indent=1), encoding, newline="\r\n")
    assert sent(file=str(tmp_path / "p")) == policy


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f'{{\r\n"allow": "{KEY}', "line 2: this is not JSON"),
        (f'{{"alow": "{KEY}"}}', "no field 'alow'"),
        (f'{{"allow": "{KEY}"}}', "list of strings"),
        ('{"allow": [], "allow": []}', "twice"),
        (f'["{KEY}"]', "must be an object"),
        pytest.param("[" * 100_000, "too deeply", id="deep"),
    ],
)
def test_mistakes_in_a_policy_file(tmp_path, text, words):
    (tmp_path / "p").write_text(text)
    assert words in refusal(sent, file=str(tmp_path / "p"))


@pytest.mark.parametrize(
    ("spec", "domain", "headers"),
    [
        ("a.test:Authorization=Bearer $KEY", "a.test", {"Authorization": f"Bearer {KEY}"}),
        ("a.test/v1/a:b:X=${KEY}=$$KEY", "a.test", {"X": f"{KEY}=$KEY"}),
        ("a.test:X=${file:key}", "a.test", {"X": "$KEY in a file"}),
        ("google", "generativelanguage.googleapis.com", {"x-goog-api-key": "usual"}),
        ("openai=$KEY", "api.openai.com", {"Authorization": f"Bearer {KEY}"}),
        (
            "git:https://me@a.test/b=$KEY",
            "a.test",
            {"Authorization": basic_authorization("me", KEY)},
        ),
    ],
)
def test_secrets_are_expanded_once(monkeypatch, tmp_path, spec, domain, headers):
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setenv("GEMINI_API_KEY", "usual")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key").write_text("$KEY in a file\r\n", "utf-16")
    rules = policy_body(None, parse_secrets([spec]))["allow"][domain]
    assert rules[0]["transform"] == [{"headers": headers}]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (f"a.test:X=Bearer {KEY}", "single quotes"),
        (f"a.test:X={KEY}$$", "single quotes"),
        (f"anthropic={KEY}", "single quotes"),
        (f"git:https://a.test/b={KEY}", "single quotes"),
        (f"a.test:X=a${KEY}", "variable that it names"),
        ("a.test:X=$NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE is empty"),
        ("anthropic", "Set ANTHROPIC_API_KEY"),
        (KEY, "Give anthropic"),
    ],
)
def test_mistakes_in_a_secret(monkeypatch, spec, words):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    assert words in refusal(parse_secrets, [spec])


def test_a_suggested_flag_allows_no_more_than_was_refused():
    names = ("a.test", "github", "*", "a.test,b.test", "$(id).test", "\x1b[2J.test", "-x.test")
    suggestion = NetworkSuggestion(domains=names, cidrs=("::1",), exceptions=(), raw={})
    flag = allow_flag(refused_hosts(suggestion))
    assert flag == "--allow a.test,github.,::1"
    assert "presets" not in policy_body(parse_allowed(flag.split()[1:]), [])
