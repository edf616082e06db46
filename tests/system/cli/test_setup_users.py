"""The tokens that `pinfold setup` gives to the machine's accounts."""

import contextlib
import os
import pwd
import subprocess
from pathlib import Path

import pytest

import pinfold
from pinfold.model.home import token_path
from tests.support.network import Namespace
from tests.support.server import PINFOLD, Server

UIDS = {"alice": 61001, "bob": 61002, "bob@corp": 61003, "bob_corp": 61004, "default": 61005}


class Machine:
    """The shared server, on a machine that seems to have the accounts of UIDS."""

    def __init__(self, server, directory):
        self.server, self.directory = server, directory
        self.add_accounts()

    def add_accounts(self, **homes):
        """With root's home unless another is given, or setup would adopt other mirrors."""
        usual = pwd.getpwuid(0).pw_dir
        lines = [f"{n}:x:{uid}:{uid}::{homes.get(n, usual)}:/bin/sh\n" for n, uid in UIDS.items()]
        (self.directory / "passwd").write_text(Path("/etc/passwd").read_text() + "".join(lines))

    def setup(self, *arguments, by=None, exits=0):
        script = 'mount --bind "$0" /etc/passwd; exec "$@"'
        argv = [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            script,
            self.directory / "passwd",
            *PINFOLD,
            "setup",
        ]
        env = self.server.env | {"SUDO_UID": str(UIDS.get(by, 0))}
        done = subprocess.run([*argv, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == exits, done.stderr
        return done.stdout + done.stderr

    def token(self, name):
        return token_path(self.server.home, UIDS[name]).read_text().strip()

    def client(self, name):
        return pinfold.Client(url=self.server.url, token=self.token(name))

    def scope(self, name):
        token = pinfold.Tokens.current(client=self.client(name))
        return token.project, token.operator


@pytest.fixture
def machine(server, client, tmp_path):
    yield Machine(server, tmp_path)
    server.connect()
    for name, uid in UIDS.items():
        token_path(server.home, uid).unlink(missing_ok=True)
        for token in [
            each for each in pinfold.Tokens.list(client=client) if each.name == f"setup:{name}"
        ]:
            pinfold.Tokens.revoke(token.id, client=client)


def test_an_account_gets_a_project_of_its_own(machine, create, tmp_path):
    (tmp_path / ".npmrc").write_text("registry=http://127.0.0.1:9/bobs/\n")
    machine.add_accounts(bob=tmp_path)
    said = machine.setup("--user", "bob", by="alice")
    theirs = create(name="theirs")
    as_bob = machine.server.env | {"PINFOLD_TOKEN": machine.token("bob")}
    removal = subprocess.run([*PINFOLD, "rm", "theirs"], env=as_bob, capture_output=True)
    assert (removal.returncode, b"no sandbox" in removal.stderr.lower()) == (1, True)
    assert theirs.run("true").code == 0
    assert (machine.scope("alice"), machine.scope("bob")) == (
        ("default", True),
        ("user/bob", False),
    )
    assert ("user/bob" in said, "/bobs" in said) == (True, False)
    with pytest.raises(pinfold.ForbiddenError):
        pinfold.Tokens.create(project="default", client=machine.client("bob"))
    with pinfold.Sandbox.create("theirs", client=machine.client("bob")) as own:
        assert own.run(["id", "-un"]).stdout == b"ubuntu\n"


@pytest.mark.slow
def test_no_two_accounts_share_a_project(machine):
    names = ["bob@corp", "bob_corp", "default"]
    for name in names:
        machine.setup("--user", name)
    assert len({"default", *(machine.scope(name)[0] for name in names)}) == 4


@pytest.mark.slow
def test_setup_again_leaves_an_account_its_project(machine, client):
    machine.setup("--user", "bob")
    first = machine.token("bob")
    machine.setup("--user", "bob")
    machine.setup(by="bob")
    assert machine.token("bob") == first
    token_path(machine.server.home, UIDS["bob"]).unlink()
    machine.setup(by="bob")
    assert machine.scope("bob") == ("user/bob", False)
    for token in [each for each in pinfold.Tokens.list(client=client) if each.name == "setup:bob"]:
        pinfold.Tokens.revoke(token.id, client=client)
    machine.setup(by="bob")
    assert machine.scope("bob") == ("user/bob", False)


@pytest.mark.slow
def test_an_operator_keeps_its_sandboxes_until_it_is_moved(machine, create):
    machine.setup(by="bob")  # The token that --user used to give.
    earlier = machine.client("bob")
    create(name="work")
    spare = pinfold.Tokens.create(operator=True, client=earlier).secret
    assert "--user bob --project user/bob" in machine.setup("--user", "bob")
    assert pinfold.Sandbox.get("work", client=machine.client("bob")).name == "work"

    token_path(machine.server.home, UIDS["bob"]).write_text(machine.server.token)
    assert "2 in all" in machine.setup("--user", "bob", "--project", "default")
    assert machine.scope("bob") == ("default", False)
    assert pinfold.Sandbox.get("work", client=machine.client("bob")).name == "work"
    for client in (earlier, pinfold.Client(url=machine.server.url, token=spare)):
        with pytest.raises(pinfold.AuthenticationError):
            pinfold.Tokens.current(client=client)
    machine.setup("--user", "bob", "--project", "user/bob")
    assert machine.scope("bob") == ("user/bob", False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--user", ""], "no account"),
        (["--user", "root", "--project", "ci"], "other than root"),
        (["--user", "nobody", "--project", "a b"], "letters, digits"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_is_made(tmp_path, arguments, cause):
    env = os.environ | {"PINFOLD_HOME": str(tmp_path / "home")}
    done = subprocess.run([*PINFOLD, "setup", *arguments], env=env, capture_output=True, text=True)
    assert (done.returncode, cause in done.stderr, os.listdir(tmp_path)) == (1, True, [])


def test_a_token_for_this_machines_own_address_never_goes_to_a_proxy():
    with contextlib.closing(Namespace()) as network, network.entered():
        network.ip("address add 10.77.0.1/32 dev lo")
        server = Server()
        server.env = {k: v for k, v in server.env.items() if not k.lower().endswith("_proxy")}
        server.env |= {
            "PINFOLD_SERVER__HOST": "10.77.0.1",
            "PINFOLD_SERVER__ALLOW_PLAIN_HTTP": "true",
            "http_proxy": "http://127.0.0.1:9",  # Nothing listens there.
        }
        try:
            assert server.start().url.startswith("http://10.77.0.1:")
            assert "setup:root" in server.cli("token", "current").stdout
        finally:
            server.remove()
