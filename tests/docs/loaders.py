"""Samples that are files, each read by the code that reads the real one."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import yaml

from pinfold.agent import Approvals
from pinfold.agent.prompts import skills
from pinfold.control.settings import Settings, load_settings
from pinfold.model.io.variables import gather_env
from pinfold.panes.custom_agents import agents_of
from pinfold.sdk.devcontainers.definition import read_definition
from pinfold.workspace.projects.file import load_project
from tests.docs.commands import mistakes, pinfold_arguments, simple_commands
from tests.docs.manual import ROOT

HERDR_PLUGIN = ROOT / "herdr-plugin"


def _env_file(path):
    with mock.patch.dict("os.environ", LOG_LEVEL="debug"):
        gather_env(None, [str(path)])


def _herdr_settings(path):
    (installed := path.parent / ".local/bin").mkdir(parents=True)
    (installed / "pinfold").symlink_to(Path(sys.executable).with_name("pinfold"))
    subprocess.run(
        [sys.executable, "-B", "-c", "import settings; settings.load_config()"],
        cwd=HERDR_PLUGIN,
        env={"HERDR_PLUGIN_CONFIG_DIR": str(path.parent), "HOME": str(path.parent)},
        check=True,
    )


def _herdr_keys(path):
    plugin = tomllib.loads((HERDR_PLUGIN / "herdr-plugin.toml").read_text())
    actions = {f"{plugin['id']}.{action['id']}" for action in plugin["actions"]}
    for key in tomllib.loads(path.read_text())["keys"]["command"]:
        assert key["command"] in actions


def _mcp_servers(path):
    [server] = json.loads(path.read_text())["mcpServers"].values()
    assert (server["command"], mistakes(server["args"])) == ("pinfold", [])


def _workflow(path):
    for step in yaml.safe_load(path.read_text())["steps"]:
        subprocess.run(["bash", "-n"], input=step["run"], text=True, check=True)
        for words in simple_commands(step["run"]):
            assert not any(map(mistakes, pinfold_arguments(words))), words


def _prometheus(path):
    [job] = yaml.safe_load(path.read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"127.0.0.1:{Settings().server.port}"]}]


DEFAULT_FILES = {"toml": "config.toml"}
LOADERS = {
    "config.toml": lambda path: load_settings(path.parent),
    "pinfold.toml": lambda path: agents_of(load_project(path.parent)),
    ".devcontainer/devcontainer.json": lambda path: read_definition(path.parents[1]),
    "approvals.toml": Approvals.load,
    ".env": _env_file,
    "SKILL.md": lambda path: skills.parse(path.read_text(), "review"),
    "herdr/config.json": _herdr_settings,
}
"""By the name that a marker gives."""
CHECKERS = {
    "herdr/config.toml": _herdr_keys,
    "mcp.json": _mcp_servers,
    "ci.yml": _workflow,
    "prometheus.yml": _prometheus,
}
"""Other programs' files. Only what they say about Pinfold can be checked."""


def file_of(sample):
    return sample.marker.get("file") or DEFAULT_FILES.get(sample.language)
