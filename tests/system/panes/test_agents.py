"""Installs, keys, settings and the set-up, with small agents that a project describes."""

import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold.panes import credentials, personal
from pinfold.panes.agents import BUILT_IN
from pinfold.workspace.projects import setups
from tests.support.oci import busybox_archive
from tests.system.panes.developer import sh, shown

KEY = "real-key-0123456789"
TOOL = """
[agents.{name}]
install = '''
mkdir "$PREFIX/bin"
echo "echo build $(cat /proc/sys/kernel/random/uuid); exec cat" > "$PREFIX/bin/tool"
chmod +x "$PREFIX/bin/tool"
'''
version = "{version}"
launch = ["tool"]
"""


@pytest.mark.slow
def test_an_agent_is_installed_once_and_a_failed_install_leaves_nothing(dev):
    name = f"tool{os.urandom(4).hex()}"

    def drives():
        return [
            d for d in pinfold.Drive.list(prefix="pane-", client=dev.client) if d.name not in old
        ]

    old = {each.name for each in pinfold.Drive.list(client=dev.client)}
    dev.write({"pinfold.toml": TOOL.format(name=name, version="exit 9")})
    assert "failed with 9" in dev.pane("start", "-yd", "-a", name, code=1).stderr
    assert (drives(), dev.sandboxes()) == ([], [])

    dev.write({"pinfold.toml": TOOL.format(name=name, version="tool </dev/null")})
    with ThreadPoolExecutor() as pool:  # As from two machines, which share no lock.
        first, second = pool.map(
            lambda machine: dev.start(name, PINFOLD_PANES_HOME=str(dev.home / machine)), "ab"
        )
    assert shown(first, "build") == shown(second, "build")
    [drive] = drives()
    assert first.run(["rm", "/opt/agent/bin/tool"], sudo=True).exit_code
    assert "Installing" not in dev.pane("start", "-yd", "-a", name).stderr

    sh(first, "echo precious > result")
    first.stop()
    with pytest.raises(pinfold.ConflictError, match=first.name):
        drive.delete()
    first.update(mounts={"/opt/agent": "removed"})  # As an earlier release could leave it.
    machine = {"PINFOLD_PANES_HOME": str(dev.home / "a")}
    assert "+precious" in dev.pane("diff", first.name, **machine).stdout
    assert "was removed" in dev.pane("attach", first.name, code=1).stderr


def test_keys_are_brokered_to_their_own_pane_and_egress_is_narrow(online, online_dev):
    dev = online_dev
    for host in ("gateway.test", "forge.test", "other.test"):
        online.internet.dns.add(host)
    dev.git("remote", "add", "origin", "git@forge.test:zoe/shop.git")
    dev.write({"pinfold.toml": '[agents.asker]\nlaunch = ["cat"]\nkeys = ["OPENAI_API_KEY"]\n'})
    dev.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "https://gateway.test/team/openai/"}
    names = dev.pane("race", "-yd", "--trust", "-a", "asker", "-a", "shell").stdout.split()
    asker, shell = map(dev.sandbox, names)

    sh(asker, 'for path in responses files; do curl -sd x "$OPENAI_BASE_URL/$path"; done')
    sent = [
        (each["path"], each["headers"].get("authorization")) for each in online.internet.requests
    ]
    assert sent == [("/team/openai/responses", f"Bearer {KEY}"), ("/team/openai/files", None)]
    assert sh(asker, "echo $OPENAI_API_KEY") == f"{credentials.PLACEHOLDER}\n"
    assert "OPENAI" not in sh(shell, "env")
    probe = (
        "for h in forge other gateway; do curl -so /dev/null https://$h.test && echo $h; done; :"
    )
    assert sh(shell, probe) == "forge\n"
    assert not [p for p in dev.state.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


@pytest.mark.parametrize("url", ["http://gateway.test", "https://zoe:hunter2@gateway.test"])
def test_a_gateway_needs_tls_and_no_login(url, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    with pytest.raises(pinfold.InvalidRequestError, match="ANTHROPIC_BASE_URL must") as raised:
        credentials.broker_keys(["ANTHROPIC_API_KEY"])
    assert "hunter2" not in raised.value.message


def test_settings_are_searched_for_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    (tmp_path / ".claude/commands").mkdir(parents=True)
    for name, content in {
        "CLAUDE.md": "Be brief.",
        ".credentials.json": "{}",
        "settings.json": json.dumps({"env": {"DB_PASSWORD": "correct horse"}}),
        "commands/own.md": f"Use {KEY}",
        "commands/push.md": "Use ghp_" + "a1B2" * 9,
        "commands/.env": "A=1",
    }.items():
        (tmp_path / ".claude" / name).write_text(content)
    settings = personal.agent_settings(BUILT_IN["claude"])
    assert settings.files == {".claude/CLAUDE.md": b"Be brief."}
    assert len(settings.held_back) == 4


def test_the_setup_runs_once_for_its_inputs(dev):
    run = (
        "mkdir -p node_modules var/empty; cat /proc/sys/kernel/random/uuid"
        " | tee node_modules/id src/made > ~/id"
    )
    dev.write({"pinfold.toml": f"[setup]\nrun = '{run}'\ninputs = ['*.lock']\n", "a.lock": "1"})
    dev.write({".gitignore": "made\n", "old/deep/file": ""})
    probe = "test -d var/empty && sort -u node_modules/id src/made ~/id"
    first = sh(dev.start(), probe)
    assert len(first.split()) == 1

    (dev.root / "notes.txt").unlink()
    shutil.rmtree(dev.root / "old")
    dev.write({"src/app.py": "edited\n"})
    second = dev.start()
    assert sh(second, f"{probe}; cat src/app.py; ls -d notes.txt old; :") == first + "edited\n"
    assert dev.pane("diff", second.name).stdout == "No changes.\n"

    dev.write({"a.lock": "2"})
    assert sh(dev.start(), probe) != first


def test_a_setup_is_for_an_images_content_and_not_its_name(dev):
    def version(content):
        archive = io.BytesIO(busybox_archive(files={"/tool": content}))
        pinfold.Images.import_archive(archive, name="pane-tools", client=dev.client)
        return setups.image_version(dev.client, "pane-tools:latest")

    assert version(b"old") != version(b"new")
    pinfold.Images.remove("pane-tools", client=dev.client)
