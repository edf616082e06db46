"""A pytest plugin for the machine: tests that ask for the default image get a small likeness.

Where PINFOLD_TEST_REUSE names a home, that already has one, with real programs: see pausing.py.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import oci
from tests.support.api import EXTRAS, Api
from tests.support.server import Server

_NAME = "stand-in"
_TOOLS = ("bash", "find", "head", "ls", "pgrep", "ps")
_MODULES = ("ctypes/__init__", "ctypes/_endian", "struct", "types")
_ENCODINGS = ("__init__", "aliases", "utf_8")


def pytest_configure():
    Server.may_fork = False
    Server.default_image = _NAME


def _archive():
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    tools = [Path("/usr/bin", name) for name in _TOOLS]
    programs = [
        python,
        *stdlib.glob("lib-dynload/_ctypes.*"),
        *stdlib.glob("lib-dynload/_struct.*"),
    ]
    linked = subprocess.check_output(["ldd", *tools, *programs], text=True)
    libraries = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked)}
    names = [*_MODULES, "os", *(f"encodings/{name}" for name in _ENCODINGS)]
    kept = {*programs, *libraries, *(stdlib / f"{name}.py" for name in names)}
    files = {str(path): path for path in kept} | {f"/opt/bin/{path.name}": path for path in tools}
    entries = [oci.file(name[1:], path.read_bytes(), mode=0o755) for name, path in files.items()]
    env = {"PATH": f"/opt/bin:{python.parent}:/bin", "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    layers = oci.busybox_layer(), oci.layer(*entries, oci.directory("vercel"))
    return oci.oci_archive(*layers, user="app", env=env, workdir="/home/app", compression="")


@pytest.fixture(scope="session", autouse=True)
def _default_image():
    create, served = Api.create, set()

    def create_with_stand_in(api, **body):
        if body.get("image") == "default":
            body["image"] = _NAME
            if api not in served and "PINFOLD_TEST_REUSE" not in os.environ:
                api.post(f"{EXTRAS}/images/import", params={"name": _NAME}, content=_archive())
                served.add(api)
        return create(api, **body)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Api, "create", create_with_stand_in)
        yield
