"""What a restored container's processes had of the host: files of its volumes, and connections."""

import uuid

import pytest

import pinfold
from tests.support.api import DRIVES
from tests.support.probes import ALLOWED, ONLY_ALLOWED, Conversation
from tests.support.server import eventually

pytestmark = pytest.mark.container_only("it is about CRIU")

_WATCH = """
for (const place of ["/work", "/tmp"])
    require("fs").watch(place, (_, name) => name == "new" && console.log(place));
console.log("ready");
"""


def test_a_watch_follows_the_new_copies_of_the_files(server, create):
    """A file handle would lead to the subvolume that the dump was made on."""
    server.api.drive(drive := f"watched-{uuid.uuid4().hex[:8]}")
    box = create(image="default", pausable=True, mounts={"/work": {"drive": drive}})
    box.start("sh", "-c", 'node -e "$0" > /dev/shm/seen', _WATCH)
    eventually(lambda: box.run("cat", "/dev/shm/seen").stdout)
    box.api.post(f"{box.extras_path}/pause")
    box.resume().sh("touch /work/new /tmp/new")
    eventually(lambda: {*box.sh("cat /dev/shm/seen").split()} == {"ready", "/work", "/tmp"})
    box.delete(deleteOrphanSnapshots=True)
    server.api.delete(f"{DRIVES}/{drive}")


@pytest.fixture
def criu(server):
    pinfold.Engines.prepare_pausing(client=pinfold.Client(url=server.url, token=server.token))


def test_an_idle_connection_outlasts_a_copy_and_is_reset_in_it(criu, online):
    online.internet.dns.add(ALLOWED)
    box = online.api.create(pausable=True, networkPolicy=ONLY_ALLOWED)
    conversation = Conversation(box)
    conversation.echoes("before")
    fork = box.fork(withMemory=True)
    assert fork.session["pinfoldRestore"]["code"] == "restored"
    eventually(lambda: fork.run("pidof", "nc").code)
    conversation.echoes("after")
    fork.sh("rm /tmp/say")
    Conversation(fork).echoes("anew")
