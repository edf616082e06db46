"""The linter of the project's JavaScript. It runs as a test because the tests provide Node."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.checkout import CHECKOUT
from tests.support.npm import path_with_node, with_packages

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def lint(tmp_path_factory):
    installed = with_packages(HERE / "oxlint", tmp_path_factory.mktemp("lint") / "oxlint")

    def run(*paths):
        argv = [installed / "node_modules/.bin/oxlint", "-c", ".oxlintrc.json", "--format=unix"]
        env = os.environ | {"PATH": path_with_node()}
        return subprocess.run(
            [*argv, *paths], cwd=CHECKOUT, env=env, capture_output=True, text=True
        )

    return run


def test_all_javascript_passes(lint):
    done = lint("src", "tests", "examples")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_mistake_would_not(lint, tmp_path):
    (tmp_path / "typo.js").write_text("consol.log(1);\n")
    done = lint(tmp_path / "typo.js")
    assert (done.returncode, "no-undef" in done.stdout) == (1, True)
