"""Images and sandboxes from a devcontainer.json."""

import json
import subprocess

import pytest

import pinfold
from tests.support.builds import START
from tests.support.cli import Cli
from tests.support.server import eventually

FILE = ".devcontainer/devcontainer.json"


def create(project, document, files=(), **options):
    project.write({FILE: json.dumps(document), **dict(files)})
    project.events = []
    return pinfold.DevContainers.create_sandbox(
        project.directory, progress=project.events.append, client=project.client, **options
    )


def sh(sandbox, script):
    return sandbox.run(script, shell=True, check=True).stdout_text


def test_a_ready_sandbox_from_one_call(project):
    odd = "a \"b\" 'c' $d\\e\nf"
    document = {
        "build": {"dockerfile": "Dockerfile", "context": "..", "args": {"V": 7}, "target": "dev"},
        "remoteUser": "app",
        "containerEnv": {"ODD": odd, "TOKEN": "${localEnv:TOKEN}", "ELSE": "${env:UNSET:a:b}"},
        "remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin"},
        "forwardPorts": [3000],
        "hostRequirements": {"cpus": 1, "memory": "512mb"},
        "onCreateCommand": ["tool", "$1"],
        "updateContentCommand": {"one": "echo update $FROM_PROFILE >> log"},
        "postCreateCommand": "echo post $(id -un) >> log",
        "postStartCommand": "echo start >> log; httpd -p 3000",
    }
    files = {
        ".devcontainer/Dockerfile": "FROM tiny AS dev\nUSER root\nARG V\nCOPY notes /notes-$V\n"
        "COPY notes /workspaces/context/hidden\n"
        "RUN echo export FROM_PROFILE=yes > /home/app/.profile\nFROM dev\nRUN false\n",
        "notes": "words",
        "bin/tool": '#!/bin/sh\necho "create $1" >> log',
    }
    project.write(files)
    (project.directory / "bin/tool").chmod(0o755)
    with create(project, document, local_env={"TOKEN": "mine"}) as box:
        assert sh(box, 'printf %s "$ODD"') == odd
        said = sh(box, "id -un; pwd; echo $TOKEN $ELSE; cat /notes-7; echo; ls").split()
        assert said == ["app", "/workspaces/context", "mine", "a:b", "words", "bin", "log", "notes"]
        assert sh(box, "cat log") == "create $1\nupdate yes\npost app\nstart\n"
        info = box.info
        assert (info.ports, info.private_previews, info.memory) == ((3000,), True, 512 << 20)
        image = pinfold.Images.get(info.image, client=project.client)
        assert "mine" not in str(image.raw)
        box.stop()
        eventually(lambda: sh(box, "grep -c start log") == "2\n")
        eventually(lambda: box.run(["wget", "-qO-", "localhost:3000/notes"]).stdout == b"words")
    with create(project, document, local_env={"TOKEN": "another"}) as again:
        assert pinfold.Images.get(again.info.image, client=project.client).digest == image.digest


def test_an_images_label_adds_to_the_file_but_gets_no_variable(project):
    label = [
        {"id": "feature", "capAdd": ["SYS_PTRACE"], "postCreateCommand": "echo image >> log"},
        {"remoteUser": "app", "remoteEnv": {"STOLEN": "${localEnv:SECRET}"}},
    ]
    command = 'CMD ["sh", "-c", "id -u > /tmp/who; exec sleep 999"]'
    project.build(f"LABEL devcontainer.metadata='{json.dumps(label)}'\n{command}")
    document = {"image": project.name, "postCreateCommand": "echo file >> log"}
    with create(project, document | {"overrideCommand": False}, local_env={"SECRET": "s"}) as box:
        assert sh(box, 'id -un; cat log; echo "[$STOLEN]"') == "app\nimage\nfile\n[]\n"
        assert eventually(lambda: box.run(["cat", "/tmp/who"]).stdout) == b"0\n"
    assert "capAdd" in project.texts("warning")[0]


def git(project, *words):
    subprocess.run(["git", *words], cwd=project.directory, check=True)


def test_secrets_reach_neither_the_build_nor_the_copy_unless_named(builder, project):
    secrets = {".env": "A=1", "deploy/id_rsa": "key", "token.txt": "ghp_" + "a1B2" * 9}
    others = {".gitignore": "local.py", "local.py": "", "private/a": "", "big": "", "src/é": "e"}
    project.write(secrets | others)
    project.write(
        {
            FILE: '{"build": {"dockerfile": "Dockerfile", "context": ".."}}',
            ".devcontainer/Dockerfile": f"{START}COPY . /built",
            "pinfold.toml": "exclude = ['private/']",
        }
    )
    (project.directory / "link").symlink_to("src/é")
    git(project, "init", "-q")
    words = ["create", project.name, "--devcontainer", str(project.directory)]
    said = Cli(builder.env)(*words, "--exclude", "big", "--include", "deploy/id_rsa").stderr
    assert b"Holding back .env" in said
    expected = ".devcontainer .gitignore deploy link pinfold.toml src"
    box = pinfold.Sandbox.get(project.name, client=project.client)
    for place in (".", "/built"):
        assert sh(box, f"cd {place}; echo $(ls -A); cat link deploy/*") == f"{expected}\nekey"
    box.delete()


def test_the_copy_is_a_new_repository_with_nothing_of_the_users(new_project, server):
    project = new_project(server)
    project.write({"xx/outside": "", "../outside": "secret"})
    git(project, "init", "-q")
    git(project, "remote", "add", "origin", "https://zoe:hunter2@git.test/app")
    git(project, "add", "xx")
    index = project.directory / ".git/index"  # An archive of a project can bring any index.
    index.write_bytes(index.read_bytes().replace(b"xx/outside", b"../outside"))
    with create(project, {"image": "default"}) as box:
        said = sh(box, "git remote; git status --short; git log --format=%s; git ls-files")
    assert said.split() == ["Baseline", FILE, "xx/outside"]
    assert project.texts("warning") == ["Holding back ../: it leads outside the directory."]


def test_a_command_that_fails_leaves_no_sandbox(project):
    document = {"image": "tiny", "onCreateCommand": "echo why; exit 3", "postCreateCommand": "id"}
    with pytest.raises(pinfold.InvalidRequestError, match="onCreateCommand failed with 3") as error:
        create(project, document, name=project.name)
    assert (error.value.details["output"], project.output) == ("why\n", "why\n")
    assert not list(pinfold.Sandbox.list(prefix=project.name, client=project.client))


def test_a_user_that_the_image_lacks_is_named(project):
    said = r"devcontainer\.json: .* for the user vscode: .*unknown user.* change remoteUser"
    with pytest.raises(pinfold.InvalidRequestError, match=said):
        create(project, {"image": "tiny", "remoteUser": "vscode"})


@pytest.mark.parametrize(
    "build",
    [
        {"dockerfile": "Dockerfile", "context": "../.."},
        {"dockerfile": "Dockerfile", "context": "out"},
        {"dockerfile": "out/Dockerfile"},
        {"dockerfile": "${localWorkspaceFolder}/../Dockerfile"},
    ],
)
def test_nothing_outside_the_project_is_read(project, build):
    project.write({".devcontainer/Dockerfile": START, "../Dockerfile": START})
    (project.directory / ".devcontainer/out").symlink_to("../..")
    with pytest.raises(pinfold.InvalidRequestError, match="leads out of the project"):
        create(project, {"build": build})


def test_the_file_cannot_be_a_link_to_another_projects(project):
    project.write({"../other.json": '{"image": "tiny"}'})
    (project.directory / ".devcontainer.json").symlink_to("../other.json")
    with pytest.raises(pinfold.InvalidRequestError, match="leads out of the project"):
        pinfold.DevContainers.build_image(project.directory, name="x", client=project.client)


def test_the_command_line_asks_before_it_lends_a_variable(builder, project, tmp_path):
    document = {
        "image": "tiny",
        "containerEnv": {"A": "${localEnv:MINE}", "B": "plain"},
        "initializeCommand": f"touch {tmp_path}/ran",
    }
    with pytest.raises(pinfold.InvalidRequestError, match="asks for your variables MINE"):
        create(project, document, ignore=["initializeCommand"])
    cli = Cli(builder.env | {"MINE": "lent", "PINFOLD_PANES_HOME": str(tmp_path / "state")})
    words = ["create", project.name, "--devcontainer", str(project.directory)]
    assert "add --ignore initializeCommand" in cli.error(*words)
    words += ["--ignore", "initializeCommand"]
    assert b"copy your variable MINE" in cli(*words, exits=1).stderr
    assert b"Going on without initializeCommand" in cli(*words, "--trust").stderr
    box = pinfold.Sandbox.get(project.name, client=project.client)
    assert sh(box, "echo $A") == "lent\n"
    box.delete()
    flags = ["--devcontainer", "--trust", *words[-2:], "--name", project.name]
    cli("image", "build", str(project.directory), *flags)
    assert project.sh("echo $A$B $PWD") == "plain /workspaces/context\n"
    assert not (tmp_path / "ran").exists()
