"""Login shells keep the PATH and the variables that they were given, whatever /etc/profile does."""

import pytest

from pinfold.model.protocol.screens import LOGIN_SHELL
from tests.support import oci
from tests.support.api import EXTRAS

# As Alpine's does, this resets two variables and then runs the scripts.
PROFILE = """
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PAGER=less
for each in /etc/profile.d/*.sh; do . "$each"; done
"""
PATH = "/opt/my tools:/opt/*:/usr/bin:/bin"
SHOW = 'echo "$PATH|$MOOD"'


@pytest.fixture(scope="module")
def default(server):
    box = server.api.create(image="default", env={"PATH": PATH, "MOOD": "calm"}, persistent=False)
    yield box
    box.delete()


@pytest.mark.parametrize(
    "shell", [("bash", "-lc"), ("sh", "-lc"), ("sudo", "-i"), ("sudo", "-u", "daemon", "sh", "-lc")]
)
def test_debians_profile_keeps_the_sandboxes_path(default, shell):
    default.write("/tmp/show", SHOW.encode(), mode=0o755)
    ran = default.run(*shell, "/tmp/show")
    assert (ran.stdout.startswith(f"{PATH}:"), ran.stdout[-6:], ran.stderr) == (True, "|calm\n", "")


def test_the_terminals_shell_keeps_it(default):
    command = default.start(*LOGIN_SHELL, attachStdin=True, pty={"cols": 200, "rows": 24})
    default.feed(command, f"{SHOW}; exit\n".encode())
    assert f"{PATH}:" in default.finish(command).stdout


def test_a_clean_login_still_finds_the_images_programs(default):
    assert "/vercel/bin" in default.sh("sudo su - ubuntu -c 'echo $PATH'").strip().split(":")


def test_an_imported_image_keeps_its_path_behind_what_its_scripts_add(server, create):
    files = {
        "etc/profile": PROFILE,
        "etc/profile.d/go.sh": "PATH=/first:$PATH:/last",
        "opt/bin/tool": "#!/bin/sh\necho $PATH $PAGER",
    }
    archive = oci.busybox_archive(env={"PATH": "/opt/bin:/bin"}, files=files)
    server.api.post(f"{EXTRAS}/images/import", params={"name": "login"}, content=archive)
    box = create(image="login", env={"PAGER": "cat", "NOTE": "a\nPATH=/wrong"})
    server.api.delete(f"{EXTRAS}/images", name="login")
    rest = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/last"
    assert box.run("sh", "-lc", "tool").stdout == f"/first:/opt/bin:/bin:{rest} cat\n"
    assert box.run("sh", "-lc", "sh -lc tool").stdout == f"/first:/opt/bin:/bin:{rest} cat\n"
