import inspect
import re
import subprocess
import sys

import pytest

import pinfold

PAIRS = [name.removeprefix("Async") for name in pinfold.__all__ if name.startswith("Async")]


def modules_after(statement):
    script = f"import sys; old = set(sys.modules); {statement}; print(*set(sys.modules) - old)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_the_package_imports_nothing_else():
    assert modules_after("import pinfold") == {"pinfold"}


def test_the_sync_client_imports_nothing_slow_or_unix_only():
    loaded = modules_after("from pinfold import *")
    assert not loaded & {"asyncio", "httpx", "rich", "tarfile", "fcntl", "pwd", "termios"}


def test_every_public_name_resolves():
    assert [getattr(pinfold, name).__name__ for name in pinfold.__all__] == pinfold.__all__
    assert not hasattr(pinfold, "Api")


def test_type_checkers_see_the_public_names_and_no_others():
    typed = re.findall(r"from (\S+) import (\w+) as \2\n", inspect.getsource(pinfold))
    assert {name: module for module, name in typed} == pinfold._MODULES


@pytest.mark.parametrize("name", PAIRS)
def test_sync_and_async_offer_the_same(name):
    def members(kind):
        return {
            key: (value.__doc__, callable(value) and inspect.signature(value).parameters)
            for key, value in inspect.getmembers(kind)
            if not key.startswith("_")
        }

    assert members(getattr(pinfold, name)) == members(getattr(pinfold, f"Async{name}"))


@pytest.mark.parametrize("call", [pinfold.Sandbox.create, pinfold.Sandbox.get_or_create])
def test_an_unknown_option_is_a_type_error(call):
    with pytest.raises(TypeError, match="unexpected keyword argument 'memroy'"):
        call("a", memroy="2G", client=pinfold.Client(url="http://127.0.0.1:1", token="t"))


def test_type_checkers_see_the_sync_signatures(tmp_path):
    (tmp_path / "use.py").write_text("""
from typing import assert_type
from pinfold import Chunk, Command, Drive, Images, ImageInfo, Mount, Result, Sandbox, Snapshot

with Sandbox.create("a", memory="2G") as sandbox:
    assert_type(sandbox.run(["ls"], timeout=1), Result)
    assert_type(sandbox.start(["ls"]), Command)
    assert_type(sandbox.files.read_bytes("a"), bytes)
    with sandbox.stream(["ls"]) as output:
        assert_type(next(output), Chunk)
    sandbox.run(["ls"], sudo="yes")  # type: ignore[arg-type]
    assert_type(sandbox.snapshot(), Snapshot)
    assert_type(sandbox.rollback("a"), Snapshot | None)
    assert_type(drive := Drive.get("a").fork("b"), Drive)
    assert_type(sandbox.fork(mounts={"/a": drive, "/b": Mount(drive), "/c": "c"}), Sandbox)
    sandbox.delete(snapshots="some")  # type: ignore[arg-type]
assert_type(next(Sandbox.list()), Sandbox)
assert_type(Images.pull("a"), ImageInfo)
Sandbox.create(memroy="2G")  # type: ignore[call-arg]
Sandbox.get_or_create("a", vcpus="2")  # type: ignore[arg-type]
sandbox.update(image="a")  # type: ignore[call-arg]
sandbox.fork(ports=80)  # type: ignore[arg-type]
""")
    argv = [sys.executable, "-m", "mypy", "--strict", "use.py"]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
