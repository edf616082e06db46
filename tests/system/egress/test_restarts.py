"""The server and the gateway each die under a running sandbox."""

import os
import signal

from tests.support.network import ECHO_PORT, PUBLIC
from tests.support.probes import (
    ALLOWED,
    DENIED,
    ONLY_ALLOWED,
    Conversation,
    curl,
    injecting,
    set_policy,
    verdicts,
    wget,
)
from tests.support.server import eventually


def test_connections_survive_the_servers_death(online, sandbox, internet):
    box = sandbox(ONLY_ALLOWED, image="tiny")
    conversation = Conversation(box)
    conversation.echoes("before")
    box.start("sh", "-c", f"for n in $(seq 600); do wget -qO /dev/null {ALLOWED}; sleep 0.1; done")
    online.kill()
    try:
        internet.requests.clear()
        eventually(lambda: len(internet.requests) > 1)
    finally:
        online.start()
    conversation.echoes("after")
    assert internet.arrivals.count((PUBLIC, ECHO_PORT)) == 1
    assert (ALLOWED, ECHO_PORT, "allowed") in verdicts(box)
    set_policy(box, {"mode": "deny-all"})
    conversation.wait_until_cut()


def test_a_killed_gateway_is_replaced_with_every_policy(online, sandbox, internet):
    plain, brokered = sandbox(ONLY_ALLOWED, image="tiny"), sandbox(injecting("lent-4f6a1c90"))
    # After a restart, the policies come from the catalog.
    online.restart()
    conversation = Conversation(plain)
    conversation.echoes("before")
    os.kill(online.gateway_pid(), signal.SIGKILL)
    conversation.wait_until_cut()
    eventually(lambda: curl(brokered, "-f", f"https://{ALLOWED}/").code == 0)
    assert internet.requests[-1]["headers"]["authorization"] == "lent-4f6a1c90"
    eventually(lambda: wget(plain, f"http://{ALLOWED}/").code == 0)
    assert "403" in wget(plain, f"http://{DENIED}/").stderr
