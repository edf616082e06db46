import shutil
import subprocess
import sys
import zipfile

import pytest

import pinfold
from tests.support.checkout import CHECKOUT

EXAMPLES = CHECKOUT / "examples"


@pytest.fixture
def example(server):
    def run(name, *arguments, exits=0):
        argv = [sys.executable, EXAMPLES / name, *arguments]
        done = subprocess.run(argv, env=server.env, capture_output=True, text=True)
        assert done.returncode == exits, done.stderr
        return done

    return run


@pytest.fixture
def drives(server):
    client = pinfold.Client(url=server.url, token=server.token)
    return lambda prefix: list(pinfold.Drive.list(prefix=prefix, client=client))


def test_read_only_workers_carry_out_a_plan(example, drives):
    before = {drive.name for drive in drives("plan-")}
    *reports, total = example("shared_plan.py").stdout.splitlines()
    assert total == "Total: 9592"
    assert len({report.partition(":")[0] for report in reports}) == 4
    assert {drive.name for drive in drives("plan-")} == before


def write_wheel(directory):
    with zipfile.ZipFile(directory / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "def greet(name): return f'Hello, {name}'")
        info = "greeting-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_a_repository_is_installed_once_and_reused(example, drives, tmp_path):
    source, wheels = tmp_path / "source", tmp_path / "wheels"
    source.mkdir()
    wheels.mkdir()
    (source / "requirements.txt").write_text("greeting==1.0\n")
    (source / "app.py").write_text("import greeting, sys; print(greeting.greet(sys.argv[1]))")
    archive = shutil.make_archive(tmp_path / "repo", "gztar", source)
    command = "install_once.py", archive, wheels, "python", "app.py"

    assert "greeting" in example(*command, "nobody", exits=1).stderr
    assert drives("workspace-") == []

    write_wheel(wheels)
    first, second = example(*command, "first"), example(*command, "second")
    [drive] = drives("workspace-")
    assert (first.stdout, first.stderr) == ("Hello, first\n", f"Installing {drive.name}\n")
    assert (second.stdout, second.stderr) == ("Hello, second\n", f"Reusing {drive.name}\n")
    assert drive.info.version == 1
    drive.delete()


def test_a_reviewer_checks_what_only_the_coder_can_change(example):
    assert example("coder_and_reviewer.py").stdout.splitlines() == [
        "reviewer: AssertionError: got 102, not 120",
        "reviewer edits the code: Permission denied",
        "reviewer lists the coder's home: Permission denied",
        "coder reads: AssertionError: got 102, not 120",
        "reviewer: approved",
    ]
