"""A login to the default image, which has bash, sudo and a profile."""

import pinfold
from tests.support.cli import Cli


def test_a_login_has_what_a_command_has(server):
    client, cli = pinfold.Client(url=server.url, token=server.token), Cli(server.env)
    with pinfold.Sandbox.create(env={"with.dots": "yes"}, client=client) as sandbox:
        expected = set(sandbox.run(["env"]).stdout_text.splitlines())
        assert any(each.startswith("NODE_EXTRA_CA_CERTS=") for each in expected)
        assert expected <= set(cli("ssh", sandbox.name, "env").stdout.decode().splitlines())

        typed = b"shopt -q login_shell && echo $(sudo id -un)-$(node -p 6*7); exit\n"
        assert b"root-42" in cli("ssh", sandbox.name, "-t", stdin=typed).stdout
