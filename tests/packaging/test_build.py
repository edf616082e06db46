"""Building where no server can run, as on macOS and Windows."""

import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.packaging.support import ROOT, package_files, run


@pytest.mark.parametrize(
    ("system", "machine", "needed"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("linux", "riscv64", False),
        ("darwin", "x86_64", False),
        ("darwin", "arm64", False),
        ("win32", "AMD64", False),
    ],
)
def test_the_compiler_is_fetched_only_where_there_is_a_guest(system, machine, needed):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    [zig] = [each for each in map(Requirement, listed) if each.name == "ziglang"]
    assert zig.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == needed


def test_without_a_guest_the_wheel_is_pure_and_has_every_other_file(tmp_path):
    build = (
        "import hatchling.build, platform, sys; platform.machine = lambda: 'arm64'; "
        "sys.modules['ziglang'] = None; print(hatchling.build.build_wheel(sys.argv[1]))"
    )
    name = run(sys.executable, "-c", build, tmp_path, cwd=ROOT).strip()
    assert name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(tmp_path / name) as wheel:
        assert {each for each in wheel.namelist() if ".dist-info/" not in each} == package_files()
