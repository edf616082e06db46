"""Reading a user's package settings."""

import base64

import pytest

from pinfold.host.network.survey import survey
from pinfold.model.egress.git import basic_authorization
from pinfold.model.egress.policy import Mirror

LOGIN = basic_authorization("ann", "p@ss")
INDEX, REGISTRY = "https://pip.corp.test/simple", "https://npm.corp.test/team/"


@pytest.fixture(autouse=True)
def _without_apt(monkeypatch):
    """It can take seconds to answer."""
    monkeypatch.setattr("pinfold.host.network.survey.find_program", lambda _: None)


@pytest.fixture(params=["plain", "BOM and CRLF"])
def mirrors(request, tmp_path):
    """Those found in the given files and variables, without this machine's own."""

    def find(files, **env):
        for name, text in files.items():
            if request.param != "plain":
                text = "\ufeff" + text.replace("\n", "\r\n")
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        return [each for each in survey(env, tmp_path).mirrors if ".corp.test" in each.url]

    return find


def test_pip_conf(mirrors):
    text = (
        "[global]\nindex_url = https://ann:p%40ss@pip.corp.test/simple\n"
        "[install]\nextra-index-url =\n  https://a.corp.test/\n  http://b.corp.test:81/\n"
    )
    assert mirrors({".config/pip/pip.conf": text}) == [
        Mirror("pip", INDEX, LOGIN),
        Mirror("pip-extra", "https://a.corp.test/", None),
        Mirror("pip-extra", "http://b.corp.test:81/", None),
    ]


@pytest.mark.parametrize(
    ("lines", "login"),
    [
        ("//npm.corp.test/team/:_authToken=${NPM_TOKEN}", "Bearer t0ken"),
        (f'//npm.corp.test/:_auth="{LOGIN[6:]}"', LOGIN),
        (
            "//npm.corp.test/:username=ann\n"
            f"//npm.corp.test/:_password={base64.b64encode(b'p@ss').decode()}",
            LOGIN,
        ),
        ("//other.corp.test/:_authToken=theirs\n; //npm.corp.test/:_authToken=old", None),
        ("email=\n//npm.corp.test/:_authToken=t0ken", "Bearer t0ken"),
    ],
)
def test_npmrc(mirrors, lines, login):
    found = mirrors({".npmrc": f"registry = {REGISTRY}\n{lines}\n"}, NPM_TOKEN="t0ken")
    assert found == [Mirror("npm", REGISTRY, login)]


@pytest.mark.parametrize(
    ("entry", "login"),
    [
        ("machine pip.corp.test\n  login ann\n  password p@ss", LOGIN),
        ("machine pip.corp.test password p@ss login ann", LOGIN),
        ('machine pip.corp.test login ann account x password "p@ss"', LOGIN),
        ("# machine pip.corp.test login old password old", None),
        ("machine pip.corp.test.other.test login bob password theirs", None),
        ("machine pip.corp.test\ndefault login bob password theirs", None),
    ],
)
def test_netrc(mirrors, entry, login):
    netrc = f"{entry}\nmachine other.test login bob password theirs\n"
    assert mirrors({".netrc": netrc}, PIP_INDEX_URL=INDEX) == [Mirror("pip", INDEX, login)]


def test_variables_beat_files(mirrors):
    files = {
        ".pip/pip.conf": "[global]\nindex-url = https://old.corp.test/\n",
        ".npmrc": "registry=https://old.corp.test/\n",
    }
    found = mirrors(files, PIP_INDEX_URL=INDEX, npm_config_registry=REGISTRY)
    assert found == [Mirror("pip", INDEX, None), Mirror("npm", REGISTRY, None)]


def test_broken_settings_are_passed_over(mirrors):
    files = {".pip/pip.conf": "no section\n", ".npmrc": "registry=https://[npm.corp.test/\n"}
    assert mirrors(files, PIP_EXTRA_INDEX_URL="https://a.corp.test:port/ file:///a.corp.test") == []


def test_the_proxy(tmp_path):
    found = survey({"https_proxy": "http://p.test:1", "NO_PROXY": "a.test, .b.test"}, tmp_path)
    assert (found.proxy, found.no_proxy) == ("http://p.test:1", ("a.test", ".b.test"))
