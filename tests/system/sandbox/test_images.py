"""What the images provide, seen from inside."""

import json

import pytest

from tests.support import oci
from tests.support.api import EXTRAS, refusal

IMAGES = f"{EXTRAS}/images"
TOOLS = """
    apt-get awk base64 bash cc chmod chown cp curl env find g++ getent git gpasswd groupadd id jq
    less ln make mkdir mktemp mount mv node npm npx pgrep pip ps python python3 readlink realpath
    rev rg rm setpriv sleep ssh stat sudo truncate useradd usermod uv vim which xargs
"""


@pytest.fixture(scope="module")
def default(server):
    box = server.api.create(image="vercel/sandbox/universal:latest", persistent=False)
    yield box
    box.delete()


def test_the_default_image_has_its_tools(default):
    assert (
        default.sh(
            f"for t in {' '.join(TOOLS.split())}; do command -v $t >/dev/null || echo $t; done"
        )
        == ""
    )
    assert default.run("kill", "-l").code == 0
    versions = default.sh("node -v; python -V; cat /etc/debian_version").split()
    assert (versions[0][:4], versions[2][:5], versions[3][:3]) == ("v24.", "3.13.", "13.")


def test_the_default_user_and_sudo(default):
    assert default.sh("echo $(id -un) $HOME $PWD $LANG") == "ubuntu /vercel /vercel C.UTF-8\n"
    ran = default.run("sudo", "sh", "-c", "echo $USER $HOME $KEPT", env={"KEPT": "yes"})
    assert (ran.stdout, ran.stderr) == ("root /root yes\n", "")
    path = default.sh("echo $PATH", sudo=True).strip().split(":")
    assert {"/vercel/bin", "/usr/local/bin"} <= set(path)


def test_other_users_are_real_and_have_no_sudo(default):
    default.sh("useradd -m other; groupadd team; usermod -aG team ubuntu", sudo=True)
    assert "team" in default.sh("id -Gn")
    assert default.run("sudo", "-u", "other", "sudo", "-n", "true").code == 1


def test_pip_npm_and_the_compiler_work_as_the_user(default):
    default.write("js/package.json", b'{"name": "hi-js", "version": "1.0.0", "bin": "hi.js"}')
    default.write("js/hi.js", b"#!/usr/bin/env node\nconsole.log('js')")
    default.write("hi.c", b'#include <stdio.h>\nint main() { puts("c"); }')
    info = "w/hi-1.dist-info"
    default.write(f"{info}/METADATA", b"Metadata-Version: 2.1\nName: hi\nVersion: 1\n")
    default.write(f"{info}/WHEEL", b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    default.write(f"{info}/entry_points.txt", b"[console_scripts]\nhi-py = hi:main\n")
    default.write(f"{info}/RECORD", b"")
    default.write("w/hi.py", b"def main(): print('py')")
    script = """
        (cd w && python -m zipfile -c ../hi-1-py3-none-any.whl *)
        pip install -q --no-index hi-1-py3-none-any.whl; hi-py
        npm install -g --offline --silent ./js; hi-js
        make -s hi; ./hi
    """
    assert default.sh(script) == "py\njs\nc\n"


def test_the_tools_that_agents_reach_for_work_as_the_user(default):
    default.write("tools/package.json", b'{"name": "hi-pnpm", "version": "1.0.0", "bin": "hi.js"}')
    default.write("tools/hi.js", b"#!/usr/bin/env node\nconsole.log('pnpm')")
    script = """
        set -e; cd tools
        pnpm add --global --offline "$PWD" >/dev/null; hi-pnpm; bash -lc hi-pnpm
        gh config get git_protocol
        git init -q; git lfs track '*.bin' >/dev/null; echo big >a.bin; git add a.bin
        git cat-file -p :a.bin | grep -o '^size 4'
        rsync -a a.bin copy/; tree -i --noreport copy
        sqlite3 db 'select 6 * 7'
        tmux new -d 'nano note'
        until tmux capture-pane -p | grep -o 'GNU nano'; do sleep 0.05; done; tmux kill-server
        printf 'HTTP/1.0 200 OK\\r\\n\\r\\nserved\\n' | nc -lN 8123 >/dev/null &
        until lsof -Fc -i :8123 | grep -x cnc; do sleep 0.05; done
        wget -qO- http://127.0.0.1:8123
        ping -c 1 localhost | grep -o '1 received'
        dig denied.test | grep -o 'Got answer'
    """
    assert default.sh(script).splitlines() == [
        *("pnpm", "pnpm", "https", "size 4", "copy", "a.bin", "42", "GNU nano", "cnc", "served"),
        *("1 received", "Got answer"),
    ]


def test_a_directory_of_the_image_can_be_renamed(default):
    rename = "import os; os.rename('/usr/share/vim', '/opt/vim'); assert os.listdir('/opt/vim')"
    assert default.run("python", "-c", rename, sudo=True).code == 0


@pytest.mark.parametrize(
    ("runtime", "command", "version"),
    [
        ("node24", "node -v", "v24."),
        ("node22", "node -v", "v22."),
        ("python3.13", "python -V", "3.13."),
    ],
)
def test_the_runtimes_have_the_legacy_user_and_directory(create, runtime, command, version):
    box = create(runtime=runtime)
    assert (box.session["runtime"], box.session["cwd"]) == (runtime, "/vercel/sandbox")
    assert version in box.sh(command)
    assert (
        box.sh("touch file; echo $(id -un) $PWD $(sudo id -u)")
        == "vercel-sandbox /vercel/sandbox 0\n"
    )


def test_an_images_own_path_user_and_directory_are_honoured(server, create):
    tool = oci.file("opt/bin/tool", b"#!/bin/sh\necho $(id -u):$(id -g) $PWD $MOOD", mode=0o755)
    env = {"PATH": "/opt/bin:/bin", "MOOD": "calm"}
    archive = oci.busybox_archive(user="1234:99", env=env, workdir="/srv/new", files=[tool])
    server.api.post(f"{IMAGES}/import", params={"name": "custom"}, content=archive)
    box = create(image="custom")
    server.api.delete(IMAGES, name="custom")
    assert box.run("tool").stdout == "1234:99 /srv/new calm\n"
    assert refusal(create, image="custom").code == "image_not_found"


def test_an_image_with_no_files_at_all_takes_file_calls(server, create):
    archive = oci.oci_archive(oci.layer())
    server.api.post(f"{IMAGES}/import", params={"name": "scratch"}, content=archive)
    box = create(image="scratch")
    box.write("/data", b"kept")
    assert box.read("/data") == b"kept"
    assert refusal(box.run, "sh").code == "executable_not_found"


def test_symlinks_in_an_image_cannot_steer_the_engines_mounts(server, create, tmp_path):
    links = [oci.symlink(name, str(tmp_path)) for name in ("dev", "proc", "sys")]
    links.append(oci.symlink("etc/hosts", str(tmp_path / "hosts")))
    archive = oci.oci_archive(oci.busybox_layer(), oci.layer(*links))
    server.api.post(f"{IMAGES}/import", params={"name": "links"}, content=archive)
    assert create(image="links").sh("stat -c %F /dev /proc /sys") == "directory\n" * 3
    assert list(tmp_path.iterdir()) == []


def test_a_pulled_image_runs(server, create):
    with oci.registry() as registry:
        reference = registry.push(oci.busybox_archive(env={"FROM": "registry"}), "team/tool:1")
        lines = server.api.request("POST", f"{IMAGES}/pull", {"reference": reference}).text
    assert json.loads(lines.splitlines()[-1])["images"][0]["name"] == reference
    assert create(image=reference).sh("echo $FROM") == "registry\n"


def test_built_in_names_cannot_be_taken_or_removed(server):
    archive = oci.busybox_archive()
    for error in (
        refusal(server.api.post, f"{IMAGES}/import", params={"name": "default"}, content=archive),
        refusal(server.api.delete, IMAGES, name="node24"),
    ):
        assert (error.status, error.message[:5]) == (400, "name:")
