import functools
import subprocess
import sys

import pytest

from tests.support.npm import with_newest_packages, with_packages
from tests.system.vercel.shell import HERE, Shell

CLIENTS = ("@vercel/sandbox", "@vercel/drives", "sandbox")


@pytest.fixture(scope="session")
def js_with(tmp_path_factory):
    """Gives a copy of js/ that has the JS clients and the CLI: "pinned", "3" or "newest"."""

    @functools.cache
    def copy(version):
        target = tmp_path_factory.mktemp("vercel") / "js"
        if version == "newest":
            return with_newest_packages(HERE / "js", target, CLIENTS)
        return with_packages(HERE / "js", target, HERE / "js3" if version == "3" else None)

    return copy


@pytest.fixture(scope="session")
def js(js_with):
    return js_with("pinned")


@pytest.fixture(scope="session")
def python_with(tmp_path_factory):
    """Gives a Python that has the "pinned" or the "newest" client."""

    @functools.cache
    def interpreter(version):
        if version == "pinned":
            return sys.executable
        venv = tmp_path_factory.mktemp("vercel") / "venv"
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", "vercel-sandbox"], check=True)
        return venv / "bin/python"

    return interpreter


@pytest.fixture(scope="session")
def runtimes(tmp_path_factory):
    """The programs of Bun and Deno, by name."""
    modules = with_packages(HERE / "runtimes", tmp_path_factory.mktemp("runtimes") / "all")
    found = {"bun": "@oven/*/bin/bun", "deno": "@deno/*/deno"}
    programs = {name: min(modules.glob(f"node_modules/{path}")) for name, path in found.items()}
    for program in programs.values():
        program.chmod(0o755)  # As their install scripts would have.
    return programs


@pytest.fixture(scope="module")
def shell(_online_server, tmp_path_factory, request):
    project = request.path.stem.replace("_", "-")
    opened = Shell(_online_server, tmp_path_factory.mktemp("home"), project)
    yield opened
    opened.clean()
