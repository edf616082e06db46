"""A program that looked a name up before a pause can go on using the address."""

from tests.support.network import ECHO_PORT
from tests.support.probes import ALLOWED, ONLY_ALLOWED, Conversation


def test_an_address_still_stands_for_its_name_under_the_policy_of_the_moment(criu, online):
    online.internet.dns.add(ALLOWED)
    box = online.api.create(pausable=True, networkPolicy=ONLY_ALLOWED)
    address = box.sh(f"nslookup -type=a {ALLOWED}").split()[-1]
    box.api.post(f"{box.extras_path}/pause")
    closed = box.fork(withMemory=True, networkPolicy={"mode": "deny-all"})
    assert not closed.sh(f"echo word | nc -w 5 {address} {ECHO_PORT} || true")
    box.resume()
    for each in (box.fork(withMemory=True), box):
        Conversation(each, address).echoes("again")
