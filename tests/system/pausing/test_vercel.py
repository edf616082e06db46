"""Vercel's own client resumes a paused sandbox, as it would any that has stopped."""

import shutil
from pathlib import Path

import pinfold
from tests.support.server import TINY
from tests.system.pausing.conftest import client_of
from tests.system.vercel.conftest import js as js
from tests.system.vercel.conftest import js_with as js_with
from tests.system.vercel.shell import Shell


def test_the_js_client_resumes_it_and_finds_its_command(criu, online, js, tmp_path):
    box = pinfold.Sandbox.create(image=TINY, pausable=True, client=client_of(online))
    box.run(["mkfifo", "/tmp/gate"])
    command = box.start("echo before; cat /tmp/gate", shell=True)
    box.pause()
    program = shutil.copy(Path(__file__).with_name("vercel.js"), js / "paused.js")
    said = Shell(online, tmp_path, "default").run("node", program, box.name, command.id).stdout
    assert said.split() == ["stopped", "running", "0", "before", "go"]
