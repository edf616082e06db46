"""A pane of a real project finds the tests that its checkout has.

Each published archive is made a repository. Its tests are other people's code, so the checkout's
are collected in the sandbox too, in a plain copy. The only traffic is that of pip and npm.
"""

import io
import re
import shutil
import tarfile
from typing import NamedTuple

import pytest

import pinfold
from tests.support.server import Server
from tests.system.panes.developer import Developer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


class Project(NamedTuple):
    release: str
    needs: str = ""
    with_keys: str = ""
    """Matches the test modules that hold or load a real private key, which has to be included."""


PROJECTS = {
    "requests": Project("requests==2.34.2", "trustme pytest-httpbin pysocks"),
    "httpx": Project("httpx[cli,http2,socks,zstd,brotli]==0.29.0", "chardet trio trustme uvicorn"),
    "urllib3": Project(
        "urllib3[socks,h2]==2.8.1",
        "trustme httpx quart-trio pytest-timeout pytest-socket pyopenssl",
    ),
    # Its tests import `_pytest.monkeypatch.notset`, which the newest pytest lacks.
    "flask": Project("flask[async,dotenv]==3.1.3", "pytest==8.*"),
    "pyjwt": Project("pyjwt[crypto]==2.15.1", with_keys="tests/test_advisory.py"),
    # Its tests/test_integration.py has a real token and is held back, but its settings ignore that.
    "twine": Project("twine==7.0.0", "pretend pytest-socket"),
    "oauthlib": Project(
        "oauthlib[signedtoken,signals]==4.0.1",
        with_keys="rfc5849/test_(client|signatures).py|rfc6749/test_server.py|test_service_app",
    ),
    # Its conftest.py imports a module that loads a key file.
    "paramiko": Project("paramiko==5.1.0", "icecream pytest-relaxed", with_keys="tests/"),
    "minimist": Project("minimist@1.2.8"),
    "qs": Project(
        "qs@6.17.2",
        "es-value-fixtures for-each has-bigints has-override-mistake has-property-descriptors "
        "has-proto has-symbols iconv-lite@0.5 mock-property object-inspect safer-buffer",
    ),
    "resolve": Project(
        "resolve@1.22.14",
        "array.prototype.map copy-dir mkdirp@0.5 mock-property mv object-keys rimraf@2 semver@6 "
        "tap@0.4.13 tmp@0.0.31",
    ),
}
PYTHON = {
    "fetch": 'pip download -q --no-deps --no-binary "${1%%[[=]*}" "$1"',
    "install": 'python3 -m venv /tmp/tools; /tmp/tools/bin/pip install -q pytest "$@"',
    "collect": "PYTHONPATH=src:. /tmp/tools/bin/pytest --collect-only --verbosity=-1",
    "test": r"^\S+\.py::[^\[\n]+",  # Some parameters are random, or a path.
}
NODE = {
    "fetch": 'npm pack --silent "$1"',
    "install": 'npm install --silent --ignore-scripts --prefix /tmp/tools tape "$@"',
    # Tape finds its tests only by running them. The archive of resolve lacks what one file needs.
    "collect": "export NODE_PATH=/tmp/tools/node_modules; "
    "$NODE_PATH/.bin/tape $(ls test/*.js | grep -vx test/symlinks.js)",
    "test": r"^# (?!tests |pass |fail |ok$).+",
}


@pytest.fixture(scope="module")
def server():
    with_registries = Server("[network]")
    try:
        with_registries.cli("setup")
        yield with_registries.connect()
    finally:
        with_registries.remove()


def run(sandbox, script, *arguments, cwd="/tmp", check=True):
    return sandbox.run(["sh", "-ec", script, "sh", *arguments], cwd=cwd, check=check, timeout="20m")


def check_out(dev, project, tools):
    policy = pinfold.NetworkPolicy(presets=["pypi", "npm"])
    with pinfold.Sandbox.create(client=dev.client, network=policy) as sandbox:
        script = f"mkdir new; cd new; {tools['fetch']} >&2; cat ./*"
        archive = run(sandbox, script, project.release).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(dev.home / "unpacked", filter="data")
    shutil.rmtree(dev.root)
    next((dev.home / "unpacked").iterdir()).rename(dev.root)
    for arguments in (["init", "-q"], ["add", "-Af"], ["commit", "-qm", "First"]):
        dev.git(*arguments)


def collected(sandbox, tools, directory):
    done = run(sandbox, tools["collect"], cwd=directory, check=False)
    return done, sorted(re.findall(tools["test"], done.stdout_text, re.MULTILINE))


@pytest.mark.parametrize("name", PROJECTS)
def test_a_pane_lacks_only_tests_with_keys_that_the_prompt_offers(name, server, tmp_path, request):
    dev, project = Developer(server, tmp_path), PROJECTS[name]
    request.addfinalizer(dev.leave)
    tools, needs = NODE if "@" in project.release else PYTHON, project.needs.split()
    check_out(dev, project, tools)
    pane = dev.start()
    run(pane, tools["install"], project.release, *needs)
    pane.files.upload(dev.root, "/tmp/checkout")
    done, expected = collected(pane, tools, "/tmp/checkout")
    assert tools is NODE or done.exit_code == 0, done.stdout_text + done.stderr_text
    assert expected, done.stderr_text
    _, found = collected(pane, tools, "/workspace")
    print(f"{name}: {len(found)} of {len(expected)}")
    if not project.with_keys:
        assert found == expected
        return
    assert found == [test for test in expected if not re.search(project.with_keys, test)]

    window = dev.window("start", "-d", "--agent", "shell", "--name", "whole", size=(200, 100))
    window.shows("[y/N/list/include]")
    window.enter("include")
    offered = dict(re.findall(r"^ +(\d+)  (\S+): it holds", window.shows("Send which"), re.M))
    window.enter(" ".join(offered))
    window.shows("Included, and sent whatever they hold")
    window.enter("y")
    window.ended(0)
    run(whole := dev.sandbox("whole"), tools["install"], project.release, *needs)
    assert collected(whole, tools, "/workspace")[1] == expected
