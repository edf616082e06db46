"""`pinfold config show`, and the way from a variable to a server."""

import json

import pytest

from pinfold.cli.operator.privilege import with_sudo
from tests.support.server import Server

VCPUS = "PINFOLD_DEFAULTS__VCPUS"


@pytest.fixture
def idle():
    server = Server('[defaults]\ntimeout = "90m"\n[quotas.projects."a/b"]\nmemory = "1024M"')
    yield server
    server.remove()


def test_each_setting_is_shown_as_it_is_written_with_its_source(idle):
    idle.env |= {VCPUS: "3", "PINFOLD_SERVER_PORT": "1", "PINFOLD_TOKEN": "hunter2"}
    shown = idle.cli("config", "show")
    rows = [line.split() for line in shown.stdout.splitlines()]
    assert ["defaults.timeout", "config.toml", '"1h30m"'] in rows
    assert ["defaults.vcpus", VCPUS, "3"] in rows
    assert ["defaults.disk", "default", '"32G"'] in rows
    assert [row for row in rows if "projects" in row[0]] == [
        ['quotas.projects."a/b".memory', "config.toml", '"1G"']
    ]
    assert "Did you mean PINFOLD_SERVER__PORT?" in shown.stderr
    assert "hunter2" not in shown.stdout + shown.stderr


def test_a_variable_reaches_a_background_server_and_what_does_not_is_said(idle):
    idle.env[VCPUS] = "1"
    assert idle.start().add_tiny_image().api.create().session["vcpus"] == 1
    idle.env[VCPUS] = "3"
    assert f"was not given this {VCPUS}" in idle.cli("server", "start").stderr

    del idle.env[VCPUS]
    idle.configure('[defaults]\ntimeout = "1h"\n[quotas.projects."a/b"]\nmemory = "1G"')
    shown = json.loads(idle.cli("config", "show", "--json").stdout)
    assert shown["settings"]["defaults.timeout"] == {"value": "1h", "source": "config.toml"}
    assert shown["running"]["defaults.vcpus"] == {"value": 1, "source": VCPUS}
    assert (
        "has not read the present config.toml, which changes defaults.timeout." in shown["notes"][1]
    )


@pytest.mark.slow
def test_a_restart_says_which_variables_it_drops(idle):
    idle.env[VCPUS] = "1"
    before = idle.start().pid
    del idle.env[VCPUS]
    assert "defaults.vcpus is now 2" in idle.cli("server", "restart").stderr
    assert (idle.connect().pid != before, idle.cli("server", "status").stderr) == (True, "")


def test_sudo_is_told_to_keep_the_variables(tmp_path, monkeypatch):
    (tmp_path / "sudo").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(VCPUS, "1")
    option, _, names = with_sudo(tmp_path, "serve", interactive=True)[1].partition("=")
    assert (option, VCPUS in names.split(",")) == ("--preserve-env", True)
