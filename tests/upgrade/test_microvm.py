"""A microVM that an earlier release booted, under today's server."""

import subprocess

import pytest

from tests.support.api import EXTRAS
from tests.support.server import Server
from tests.upgrade import releases

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.container_only("it names its engine"),
]


def test_a_running_microvm_is_adopted_stopped_and_resumed(release):
    with releases.installed(release) as (_, python):
        server = Server()
        try:
            subprocess.run([python, "-m", "pinfold", "server", "start"], env=server.env, check=True)
            api = server.connect().add_tiny_image().api
            api.http.timeout = 1200
            api.request("POST", f"{EXTRAS}/engines/microvm/prepare", {"image": "tiny"})
            api.drive("d")
            box = api.create(
                engine="microvm",
                timeout=3_600_000,
                env={"A": "kept"},
                mounts={"/d": {"drive": "d"}},
            )
            box.sh("echo own > ~/file; echo shared > /d/file")
            job = box.start("sh", "-c", "echo before; until [ -e go ]; do sleep .1; done; echo $A")

            server.cli("server", "restart")
            box.sh("touch go")
            assert box.finish(job).stdout == "before\nkept\n"
            box.stop()
            assert box.resume().sh("cat ~/file /d/file; echo $A") == "own\nshared\nkept\n"
        finally:
            log = server.remove()
    assert "Traceback" not in log, log
