"""Finding and reading a devcontainer.json, and the scripts that its commands become."""

import json
import subprocess

import pytest

import pinfold
from pinfold.sdk.devcontainers.definition import read_definition
from pinfold.sdk.devcontainers.scripts import script

SAMPLE = """// For format details, see the specification.
{
\t"name": "Café \\ud83d\\ude00", /* shown by editors */
\t"build": {"dockerfile": "Dockerfile", "args": {"URL": "https://example.com//a",},},
\t"forwardPorts": [3000, "localhost:5432",],
\t"appPort": "127.0.0.1:8000:8010",
\t"features": {},
\t"remoteEnv": {"FACE": "\\ud83d\\ude00"},
\t"customizations": {"vscode": {"settings": {"x": "${localEnv:UNUSED}"}}},
}
"""


def read(root, content, place=".devcontainer/devcontainer.json", **options):
    (path := root / place).parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"image": "x"} | content) if isinstance(content, dict) else content
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_definition(root, **options)


def test_comments_and_trailing_commas_however_it_was_saved(tmp_path):
    found = read(tmp_path, SAMPLE)
    assert found.properties == {
        "build.dockerfile": "Dockerfile",
        "build.args": {"URL": "https://example.com//a"},
        "forwardPorts": [3000, 5432, 8010],
        "remoteEnv": {"FACE": "😀"},
    }
    assert not found.local_variables
    assert read(tmp_path, SAMPLE.replace("\n", "\r\n").encode("utf-8-sig")) == found
    assert read(tmp_path, SAMPLE.encode("utf-16")) == found


def test_the_places_are_tried_in_the_specifications_order(tmp_path):
    with pytest.raises(pinfold.NotFoundError, match="has no"):
        read_definition(tmp_path)
    assert read(tmp_path, {}, ".devcontainer/a/devcontainer.json").file.parent.name == "a"
    with pytest.raises(pinfold.InvalidRequestError, match=r"Name one of \.devcontainer/a/"):
        read(tmp_path, {}, ".devcontainer/b/devcontainer.json")
    assert read_definition(tmp_path, ".devcontainer/b/devcontainer.json").file.parent.name == "b"
    assert read(tmp_path, {}, ".devcontainer.json").file.name == ".devcontainer.json"
    assert read(tmp_path, {}).file.parent.name == ".devcontainer"


def test_all_that_is_unsupported_is_named_at_once_and_can_be_ignored(tmp_path):
    unsupported = {
        "features": {"ghcr.io/devcontainers/features/node:1": {}},
        "initializeCommand": "touch ran",
        "mounts": ["source=${localEnv:HOME}/.ssh,target=/ssh,type=bind"],
        "runArgs": ["--network=host"],
        "privileged": True,
        "workspaceMount": "source=/,target=/host,type=bind",
        "forwardPorts": ["db:5432"],
        "postCreateComand": "make",
    }
    with pytest.raises(pinfold.InvalidRequestError, match="Features are not") as raised:
        read(tmp_path, unsupported)
    assert all(f"{name} (" in raised.value.message for name in unsupported)
    found = read(tmp_path, unsupported, ignore=[*unsupported])
    assert (found.ignored.keys(), found.local_variables) == (unsupported.keys(), [])
    with pytest.raises(pinfold.InvalidRequestError, match="Compose is not supported"):
        read(tmp_path, '{"dockerComposeFile": "c.yml"}', ignore=["dockerComposeFile"])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{\n"image": "x"\n"name": "y"}', "line 3"),
        ("", "not JSON with comments"),
        ("[]", "one object"),
        ("{}", "give `image`"),
        ("[" * 5000, "nested too deeply"),
        (" " * 200_000, "larger than"),
        ({"build": "Dockerfile"}, "build must be an object"),
        ({"postCreateCommand": {"a": {"b": "c"}}}, "postCreateCommand must be text"),
        ({"containerEnv": {"A=1\nRUN x": ""}}, "containerEnv must be"),
        ({"hostRequirements": {"memory": "lots"}}, "must be a size"),
        ({"workspaceFolder": "/a/.."}, "other than /"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(tmp_path, content, said):
    with pytest.raises(pinfold.InvalidRequestError, match=r"devcontainer\.json") as raised:
        read(tmp_path, content).folders({})
    assert said in raised.value.message


@pytest.mark.parametrize(
    ("content", "top", "folder"),
    [
        ({}, "/workspaces/shop", "/workspaces/shop"),
        ({"workspaceFolder": "/app/"}, "/app", "/app"),
        ({"workspaceFolder": "/workspaces/shop/api"}, "/workspaces/shop", "/workspaces/shop/api"),
        ({"workspaceMount": "source=${localWorkspaceFolder},target=/w,type=bind"}, "/w", "/w"),
    ],
)
def test_where_the_project_goes(tmp_path, content, top, folder):
    assert read(tmp_path / "shop", content).folders({}) == (top, folder)


def test_each_form_of_command(tmp_path):
    def run(*commands):
        made = script("test", commands, "none")
        done = subprocess.run(made.argv, env=made.env, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout

    assert run("echo a='b' && echo $0", ["/bin/echo", "a='b'", "$0"]) == (
        0,
        "a=b\n/bin/sh\na='b' $0\n",
    )
    subprocess.run(["mkfifo", tmp_path / "pipe"], check=True)
    assert run({"reads": ["/bin/cat", "pipe"], "writes": "echo both > pipe"}) == (0, "both\n")
    assert run({"bad": "exit 3", "good": "echo done"}, "echo never") == (3, "done\n")
    assert script("test", ["", [], {"empty": ""}], "none") is None


def test_a_reference_cannot_be_pieced_together_past_the_users_approval(tmp_path):
    mount = "source=${localWorkspaceFolder},target=/${env:UNSET:$}{env:SECRET}"
    found = read(tmp_path, {"workspaceMount": mount})
    assert found.local_variables == ["UNSET"]
    assert "hunter2" not in str(found.folders({"SECRET": "hunter2"}))
