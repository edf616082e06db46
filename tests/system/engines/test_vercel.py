import shutil
from pathlib import Path

import pytest

from tests.support.online import online_server
from tests.system.vercel.conftest import js as js
from tests.system.vercel.conftest import js_with as js_with
from tests.system.vercel.shell import Shell


@pytest.mark.slow
def test_the_js_client_gets_microvms_in_a_project_held_to_them(microvm, js, tmp_path):
    program = shutil.copy(Path(__file__).with_name("vercel.js"), js / "microvm.js")
    with online_server('[engine.projects.default]\nallowed = ["microvm"]') as server:
        said = Shell(server, tmp_path, "default").run("node", program).stdout
    assert said.split() == [microvm.versions["kernel"], "kept"]
