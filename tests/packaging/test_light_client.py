"""The client needs no extra, none of the server's code, and no module that only Unix has."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from pinfold.cli.app import build
from tests.packaging.support import commands, run

PINFOLD = [sys.executable, Path(__file__).with_name("base_install.py")]


def test_every_command_has_its_help():
    assert run(*PINFOLD, "--every-help").count("Usage: pinfold") == len([*commands(build([]))])


def test_every_module_of_the_client_imports():
    assert "pinfold.sdk.network.forwarder" in run(*PINFOLD, "--every-module").split()


@pytest.mark.slow
def test_a_day_of_work_on_a_server_elsewhere(server, tmp_path):
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "PINFOLD_HOME": str(tmp_path / "none")}
    env |= {"PINFOLD_URL": server.url, "PINFOLD_TOKEN": server.token}
    name = f"light-{uuid.uuid4().hex[:8]}"
    (tmp_path / "work").mkdir()
    (tmp_path / "work/.env").write_text("WORD=light\n")

    def pinfold(line):
        return run(*PINFOLD, *line.replace("NAME", name).split(), env=env, cwd=tmp_path)

    assert pinfold("run --env-file work/.env -- printenv WORD") == "light\n"
    pinfold("drive create NAME")
    pinfold("create NAME --mount NAME:/data")
    pinfold("cp work NAME:/data")
    assert pinfold("exec NAME -- cat /data/work/.env") == "WORD=light\n"
    pinfold("cp NAME:/data/work back")
    assert (tmp_path / "back/.env").read_text() == "WORD=light\n"
    for line in ("ps NAME", "logs NAME", "net show NAME", "user ls NAME", "image ls", "token ls"):
        assert pinfold(line)
    for line in ("env", "df", "capacity", "doctor", "context ls", "completion bash"):
        assert pinfold(line)
    pinfold("pane ls")
    pinfold("snapshot create NAME")
    pinfold("stop NAME")
    assert name in pinfold("ls")
    pinfold("drive export NAME drive.tar")
    pinfold("rm NAME --snapshots all")
    pinfold("drive rm NAME --yes")


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("setup", "server"),
        ("mcp", "mcp"),
        *(
            pytest.param(line, "server", marks=pytest.mark.slow)
            for line in ("serve", "server start", "doctor", "ls", "backup a", "config show")
        ),
        pytest.param("agent run task", "agent", marks=pytest.mark.slow),
        pytest.param("agent ls", "agent", marks=pytest.mark.slow),
    ],
)
def test_a_command_that_needs_an_extra_says_how_to_get_it(tmp_path, line, extra):
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "PINFOLD_HOME": str(tmp_path / "none")}
    done = subprocess.run(
        [*PINFOLD, *line.split()], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    said = done.stdout + done.stderr
    assert (done.returncode != 0, "pip install" in said, f"[{extra}]" in said) == (True,) * 3, said
    assert not (tmp_path / "none").exists()
