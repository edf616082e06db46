"""Subscription logins, with a script in Codex's place. `test_real_agents.py` has the real one."""

import base64
import json

import pytest

import pinfold
from pinfold.panes import installs
from pinfold.panes.agents import BUILT_IN
from pinfold.workspace.projects.store import digest
from tests.support.subscriptions import Providers, holders
from tests.system.panes.developer import sh, shown

AUTH = ".codex/auth.json"
CODEX = f"""#!/bin/sh
[ "$1" = login ] || {{ echo started; exec cat; }}
echo Signing in; ls /workspace; mkdir -p ~/.codex; read -r line; echo "$line" > ~/{AUTH}
"""
CALL = 'curl -sd \'{"input": "ping-a"}\' https://chatgpt.com/backend-api/codex/responses'
CLUB = """[agents.club]
launch = ["sh", "-c", "echo as $(cat ~/pass); exec cat"]
login = ["sh", "-c", 'printf "Code? "; read -r code; echo $code > ~/pass']
login_files = ["pass"]
"""


@pytest.fixture
def providers(online, online_dev):
    name = installs.drive_name(BUILT_IN["codex"], None)
    drive = pinfold.Drive.get_or_create(name, client=online_dev.client)
    options = {"mounts": {"/agent": drive}, "persistent": False, "client": online_dev.client}
    with pinfold.Sandbox.create(image="tiny", **options) as installer:
        installer.files.write("/agent/bin/codex", CODEX, mode=0o755)
    with Providers(online.internet) as providers:
        yield providers
    for sandbox in online_dev.sandboxes():
        sandbox.delete()
    drive.delete()


def store_as_the_release_did(dev, key, path, text):
    record = {"format": 1, "files": {path: base64.b64encode(text.encode()).decode()}}
    dev.write({f"logins/{key}.json": json.dumps(record)}, under=dev.state)


def test_one_panes_refresh_logs_no_other_out(online_dev, providers):
    dev, grant = online_dev, providers.log_in("openai")
    window = dev.window("login", "codex")
    window.shows("Signing in")
    window.enter(grant.codex_file())
    assert "No such file" in window.ended(0)
    names = dev.pane("race", "-yd", "-a", "codex", "-a", "codex", "-a", "shell").stdout.split()
    first, second, shell = map(dev.sandbox, names)

    grant.access = "expired"
    assert "pong-a" in sh(first, f"{CALL} --retry 1")
    assert "pong-a" in sh(second, CALL)
    assert sh(first, "curl -sd x https://auth.openai.com/oauth/token || echo no") == "no\n"
    assert len(providers.refreshes) == 1
    assert '"auth_mode": "chatgpt"' in sh(first, f"cat ~/{AUTH}")
    assert holders(providers, first) == ""
    assert "pong" not in sh(shell, f"cat ~/{AUTH}; {CALL} || :")
    kept = "".join(path.read_text() for path in dev.state.glob("logins/*"))
    assert not [token for token in providers.tokens if token in kept]

    # Another developer of the same project, and then nobody.
    elsewhere = {"PINFOLD_PANES_HOME": str(dev.home / "other")}
    assert "codex has no key" in dev.pane("start", "-yd", "-a", "codex", **elsewhere).stderr
    dev.pane("login", "--forget", "codex")
    assert "Run `pinfold pane login codex`" in sh(second, CALL)
    (window := dev.window("attach", second.name)).shows("started")
    window.keys("C-c")
    window.shows("The login of codex no longer works. Run `pinfold pane login codex`")


def test_a_login_of_the_release_moves_to_the_server_and_out_of_its_panes(online_dev, providers):
    dev, grant = online_dev, providers.log_in("openai")
    names = dev.pane("race", "-yd", *["-a", "codex"] * 3).stdout.split()
    running, stopped, own = map(dev.sandbox, names)
    store_as_the_release_did(dev, "codex", AUTH, grant.codex_file())
    for sandbox, login in ((running, grant), (stopped, grant), (own, providers.log_in("openai"))):
        sandbox.run(f"mkdir ~/.codex; cat > ~/{AUTH}", shell=True, stdin=login.codex_file())
    stopped.stop()

    new = dev.start("codex")
    grant.access = "expired"
    assert "pong-a" in sh(new, f"{CALL} --retry 1")
    assert json.loads((dev.state / "logins/codex.json").read_text())["files"] == {}

    dev.window("attach", stopped.name).shows("started")
    for sandbox in (running, dev.sandbox(stopped.name)):
        assert "pong-a" in sh(sandbox, CALL)
        assert holders(providers, sandbox) == ""
    assert AUTH in holders(providers, own)
    assert "pong-a" not in sh(own, CALL)


def test_a_projects_own_agent_logs_in_inside_each_pane(dev):
    dev.write({"pinfold.toml": CLUB})
    assert "each pane logs in by itself" in dev.pane("login", "club", code=1).stderr
    store_as_the_release_did(dev, digest("club", str(dev.root)), "pass", "founder")
    shown(dev.start("club"), "as founder")

    window = dev.window("start", "--yes", "--agent", "club", "--name", "later")
    window.shows("Code?")
    window.enter("member")
    window.shows("as member")
    dev.pane("stop", "later")
    assert "Code?" not in dev.window("attach", "later").shows("as member")
