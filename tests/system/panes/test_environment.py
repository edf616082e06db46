"""Panes on the image of the project's own Dockerfile or dev container."""

import json

import pytest

import pinfold
from tests.support.server import eventually

AS_ROOT = """FROM default
USER root
RUN rm -f /usr/bin/sudo /usr/local/bin/sudo && cat /proc/sys/kernel/random/uuid > /built
COPY . /copied
"""


def sh(sandbox, script):
    return sandbox.run(script, shell=True, check=True).stdout_text


def test_a_dev_container_is_built_with_consent_from_what_is_uploaded(dev):
    document = {
        "build": {"dockerfile": "Dockerfile"},
        "workspaceMount": "source=${localWorkspaceFolder},target=/my work,type=bind",
        "workspaceFolder": "/my work/src",
        "remoteEnv": {"LENT": "${localEnv:MINE}"},
        "postCreateCommand": "cat app.py > /created",
        "postStartCommand": "echo $LENT >> /started",
    }
    files = {".devcontainer.json": json.dumps(document), "Dockerfile": AS_ROOT, ".env": "KEY=1"}
    dev.write(files | {"pinfold.toml": "devcontainer = true\n[setup]\nrun = 'echo 1 > made'"})
    asked = dev.pane("start", "--yes", "--agent", "shell", code=1).stderr
    assert "copy your variable MINE" in asked
    assert "build its own image" in asked

    pane = dev.start("shell", "--trust", MINE="lent")
    assert sh(pane, "id -u; pwd; cat /created ../made") == "0\n/my work/src\nprint('hi')\n1\n"
    assert eventually(lambda: pane.run(["cat", "/started"]).stdout) == b"lent\n"
    copied = sh(pane, "ls -A /copied").split()
    assert "notes.txt" in copied
    assert not {".env", ".git"} & {*copied}
    sh(pane, "echo four >> ../notes.txt")
    dev.pane("apply", pane.name, "--yes")
    assert (dev.root / "notes.txt").read_text().endswith("four\n")


@pytest.mark.slow
def test_a_dockerfile_is_built_again_only_as_far_as_it_changed(dev):
    def start():
        pane = dev.start("shell", "--trust")
        digest = pinfold.Images.get(pane.info.image, client=dev.client).digest
        return digest, sh(pane, "cat /built"), sh(pane, "cat /copied/notes.txt")

    dev.write({"Dockerfile": AS_ROOT, "pinfold.toml": "dockerfile = 'Dockerfile'"})
    assert start() == (first := start())
    dev.write({"notes.txt": "new"})
    assert start()[1:] == (first[1], "new")


def test_an_image_that_will_not_do_says_what_to_add(dev):
    dev.write({"Dockerfile": "FROM tiny\nUSER 4321", "pinfold.toml": "dockerfile = 'Dockerfile'"})
    said = dev.pane("start", "--yes", "--trust", "--agent", "shell", code=1).stderr
    assert "needs git" in said
    assert "home directory" in said
    assert not dev.sandboxes()
