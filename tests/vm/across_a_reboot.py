"""Two checks that run inside the machine, which test_stock_debian reboots between them."""

from pathlib import Path

from pinfold.cli.operator.service import remove_service
from tests.support.api import SANDBOXES, Box
from tests.support.server import Server, eventually
from tests.vm.service_home import as_service

HOME = Path("/var/tmp/rebooted")


def test_before():
    box = as_service(HOME).api.create(name="survivor", timeout=3_600_000)
    box.sh("echo unsaved > file")


def test_after():
    server = Server(home=HOME)
    eventually((HOME / "server.json").exists, within=600)
    box = Box(server.connect().api, server.api.get(f"{SANDBOXES}/survivor"))
    # Not `host_crashed`, which is what the next server would have made of it.
    assert box.session["pinfoldStopReason"]["code"] == "server_stopped"
    assert box.resume().read("file") == b"unsaved\n"
    server.cli("server", "stop", "--sandboxes")
    remove_service(HOME)
    assert "Traceback" not in server.remove()
