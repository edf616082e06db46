"""Pinfold as users get it: built, and installed in new environments outside the checkout."""

import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
from packaging.utils import canonicalize_name, parse_wheel_filename

from tests.packaging.support import BASE_INSTALL, ROOT, package_files, run, sources
from tests.support.server import Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.container_only("how Pinfold was installed is the same to either engine"),
]

PROGRAMS = (
    "pinfold/host/guest/pinfold-guest",
    "pinfold/host/engines/container/pinfold-launcher",
    "pinfold/host/engines/container/pinfold-sleeps.so",
    "pinfold/host/engines/microvm/pinfold-holes.so",
)
NOBODY = pwd.getpwnam("nobody")


@pytest.fixture(scope="module")
def outside():
    """Unlike pytest's directories, one that other users can enter."""
    with tempfile.TemporaryDirectory(prefix="pinfold-install-") as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@pytest.fixture(scope="module")
def repository(outside):
    for name in sources():
        (outside / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, outside / "clone" / name)
    git = ["git", "-C", outside / "clone", "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for step in (["init"], ["add", "--all"], ["commit", "--message", "All"]):
        run(*git, *step)
    (outside / "clone/.env").write_text("KEY=left-lying-around")
    return outside / "clone"


@pytest.fixture(scope="module")
def sdist(repository, outside):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "sdist"]
    run(*build, "--directory", outside, cwd=repository)
    return next(outside.glob("pinfold-*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, outside):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=outside)
    return next(outside.glob("pinfold-*.whl"))


def install(environment, requirement):
    """With the system's Python: this one may lie where other users cannot reach it."""
    python = max(Path("/usr/bin").glob("python3.[1-9][0-9]"))
    run(python, "-m", "venv", environment)
    run(environment / "bin/pip", "install", requirement, cwd="/")
    return environment / "bin"


@pytest.fixture(scope="module")
def client(wheel, outside):
    """The programs of a base install."""
    return install(outside / "client", wheel)


def test_the_sdist_leaves_out_what_lies_around(sdist):
    assert [name for name in run("tar", "-tf", sdist).split() if name.endswith("/.env")] == []


def test_the_wheel_has_every_file_and_programs_for_any_linux(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        names, programs = archive.namelist(), [archive.extract(p, tmp_path) for p in PROGRAMS]
    assert {name for name in names if ".dist-info/" not in name} == {*package_files(), *PROGRAMS}
    assert any(name.endswith("/LICENSE.musl") for name in names)
    machine = os.uname().machine
    assert {f"py3-none-manylinux_2_17_{machine}", f"py3-none-musllinux_1_1_{machine}"} <= {
        str(tag) for tag in parse_wheel_filename(wheel.name)[3]
    }
    linking = run("readelf", "--program-headers", "--dynamic", *programs)
    assert re.findall("INTERP|NEEDED", linking) == []


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_after_setup_the_main_job_runs_with_or_without_root(route, request, outside):
    if route == "wheel":
        requirement = f"{request.getfixturevalue('wheel')}[server]"
    else:
        path = request.getfixturevalue("repository")
        # Older pips, such as Debian 12's, refuse this form of URL unless it has a host.
        requirement = f"pinfold[server] @ git+file://localhost{path}"
    programs = install(outside / route, requirement)
    pinfold, server = programs / "pinfold", Server()
    as_root = {"env": server.env, "cwd": "/"}
    as_nobody = {
        "env": {"PINFOLD_HOME": str(server.home), "HOME": NOBODY.pw_dir, "PATH": os.defpath},
        "cwd": "/",
        "user": NOBODY.pw_uid,
        "group": NOBODY.pw_gid,
        "extra_groups": [],
    }
    try:
        run(pinfold, "setup", **as_root)
        assert Path(f"/proc/{server.connect().pid}/cmdline").read_text().startswith(str(programs))
        assert re.fullmatch(r"v[\d.]+\n", run(pinfold, "run", "--", "node", "-v", **as_root))
        run(pinfold, "setup", "--user", NOBODY.pw_name, **as_root)
        assert re.fullmatch(r"v[\d.]+\n", run(pinfold, "run", "--", "node", "-v", **as_nobody))
        run(pinfold, "doctor", **as_nobody)
        assert httpx.get(f"{server.connect().url}/ui/", trust_env=False).status_code == 200
    finally:
        log = server.remove()
    assert "Traceback" not in log, log


def test_the_base_install_is_light_and_works(client, server):
    listed = json.loads(run(client / "pip", "list", "--format", "json"))
    installed = {canonicalize_name(each["name"]) for each in listed} - {"pip", "setuptools"}
    assert installed == BASE_INSTALL.keys()
    assert run(client / "pinfold", "--version") == f"pinfold {version('pinfold')}\n"
    assert run(client / "pinfold", "run", "--", "echo", "hi", env=server.env, cwd="/") == "hi\n"


def test_type_checkers_see_the_installed_types(client, tmp_path):
    (tmp_path / "use.py").write_text(
        "from typing import assert_type\n"
        "from pinfold import Sandbox\n"
        "assert_type(Sandbox.create().run(['ls']).stdout_text, str)\n"
        "Sandbox.create(memroy='2G')  # type: ignore[call-arg]\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", client / "python"]
    assert run(*mypy, "use.py", cwd=tmp_path).startswith("Success")


def test_the_command_that_is_offered_for_an_extra_adds_it(wheel, outside):
    programs = install(outside / "with a space", wheel)
    importing = [programs / "python", "-c", "import pinfold.integrations.mcp.server"]
    refused = subprocess.run([programs / "pinfold", "mcp"], capture_output=True, text=True, cwd="/")
    assert subprocess.run(importing, capture_output=True, cwd="/").returncode == 1
    run(*shlex.split(refused.stderr.partition("`mcp`: ")[2]), cwd="/")
    run(*importing, cwd="/")
