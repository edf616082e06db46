"""`pinfold token`, `login` and `context`, and how a client then picks its server."""

import json
import os
import subprocess

import pytest

from pinfold import Client, InvalidRequestError, NotFoundError
from pinfold.sdk.transport.backends.origin import Origin
from pinfold.sdk.transport.contexts import Contexts, Endpoint, contexts_path, save_contexts
from tests.support.api import Api, refusal
from tests.support.server import PINFOLD
from tests.system.tokens.world import WHOAMI

WORK, HOME = "https://work.test", "https://home.test"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name in [each for each in os.environ if each.startswith("PINFOLD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.fixture
def logged_in():
    servers = {"work": Endpoint(Origin.parse(WORK), "w"), "home": Endpoint(Origin.parse(HOME), "h")}
    save_contexts(Contexts("work", servers))


def cli(*arguments, stdin="", code=0):
    done = subprocess.run([*PINFOLD, *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stderr if code else done.stdout


def test_a_token_is_made_used_from_elsewhere_and_revoked(guarded):
    made = guarded.cli("token", "create", "laptop", "--project", "remote", "--expires", "1h")
    token = made.stdout.strip()
    assert "full access to project remote" in made.stderr

    assert "not for this server" in cli("login", guarded.url, stdin="wrong", code=1)
    assert not contexts_path().exists()
    assert "context use local" in cli("login", guarded.url, "--name", "work", stdin=token + "\r\n")
    assert contexts_path().stat().st_mode & 0o777 == 0o600
    (row,) = cli("token", "ls").splitlines()[1:]
    assert row.split()[1:6] == ["laptop", "remote", "-", "-", "full"]
    listed = cli("context", "ls", "--json")
    assert json.loads(listed)[1] == {"name": "work", "url": guarded.url, "current": True}

    assert token not in cli("token", "revoke", token, code=2)
    assert "local server" in cli("logout", "--revoke")
    assert token not in contexts_path().read_text()
    assert refusal(Api(guarded.url, token).get, WHOAMI).status == 401


@pytest.mark.usefixtures("logged_in")
def test_contexts_are_switched_and_never_overwritten():
    assert "unencrypted" in cli("login", "http://work.test", stdin="t", code=1)
    assert "Pick another" in cli("login", HOME, "--name", "work", stdin="t", code=1)
    cli("context", "use", "home")
    assert Client()._endpoint() == (Origin.parse(HOME), "h")
    cli("context", "rm", "home")
    assert Client()._origin is None


@pytest.mark.usefixtures("logged_in")
@pytest.mark.parametrize(
    ("variables", "options", "url", "token"),
    [
        ({}, {}, WORK, "w"),
        ({}, {"context": "home"}, HOME, "h"),
        ({}, {"token": "t"}, WORK, "t"),
        ({}, {"url": HOME}, HOME, None),
        ({"CONTEXT": "home"}, {}, HOME, "h"),
        ({"CONTEXT": "home"}, {"url": WORK}, WORK, None),
        ({"CONTEXT": "home", "TOKEN": "t"}, {}, HOME, "t"),
        ({"CONTEXT": "home", "TOKEN": "t"}, {"url": WORK}, WORK, None),
        ({"CONTEXT": "local"}, {}, None, None),
        ({"HOME": "/srv/pinfold"}, {}, None, None),
        ({"URL": HOME}, {}, HOME, None),
        ({"URL": HOME, "TOKEN": "t"}, {}, HOME, "t"),
        ({"URL": HOME, "TOKEN": "t"}, {"context": "work"}, WORK, "w"),
        ({"URL": HOME, "TOKEN": "t"}, {"context": "local"}, None, None),
    ],
)
def test_a_token_goes_only_to_its_own_server(monkeypatch, variables, options, url, token):
    for name, value in variables.items():
        monkeypatch.setenv(f"PINFOLD_{name}", value)
    client = Client(**options)
    assert (client._origin, client._token) == (url and Origin.parse(url), token)


@pytest.mark.usefixtures("logged_in")
@pytest.mark.parametrize(
    "variables", [{"TOKEN": "t"}, {"URL": HOME, "CONTEXT": "work"}, {"CONTEXT": "absent"}]
)
def test_an_unclear_environment_is_refused(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"PINFOLD_{name}", value)
    with pytest.raises((InvalidRequestError, NotFoundError), match=r"PINFOLD_|no context"):
        Client()


@pytest.mark.usefixtures("logged_in")
@pytest.mark.parametrize(
    ("content", "complaint"),
    [('{"format": 2}', "newer Pinfold"), ("{", "damaged"), ("[]", "damaged")],
)
def test_a_file_that_cannot_be_trusted_is_not_taken_for_the_local_server(content, complaint):
    contexts_path().write_text(content)
    with pytest.raises(InvalidRequestError, match=complaint):
        Client()
