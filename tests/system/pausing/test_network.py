"""Restored processes get the policy of the moment, and still trust their sandbox's CA."""

import pytest

import pinfold
from tests.support.probes import ALLOWED
from tests.support.server import eventually
from tests.system.pausing.conftest import client_of, printed

FETCH = f"""
import ssl, sys, urllib.request
trusted = ssl.create_default_context()
print("ready", flush=True)
for _ in sys.stdin:
    try:
        print(urllib.request.urlopen("https://{ALLOWED}/", context=trusted).status, flush=True)
    except OSError:
        print("refused", flush=True)
"""


def fetch(command):
    before = len(printed(command).split())
    command.write_stdin("\n")
    return eventually(lambda: printed(command).split()[before:])[0]


@pytest.fixture
def internet(criu, online):
    online.internet.dns.add(ALLOWED)
    return online.internet


def test_a_policy_and_a_secret_that_change_during_a_pause_hold_at_once(online, internet):
    def secret(value):
        return [pinfold.Secret.header(ALLOWED, "Authorization", value)]

    box = pinfold.Sandbox.create(pausable=True, secrets=secret("first"), client=client_of(online))
    command = box.start(["python3", "-c", FETCH], open_stdin=True)
    eventually(lambda: printed(command))
    assert fetch(command) == "200"
    box.pause()
    fork = box.fork(
        with_memory=True, network=pinfold.NetworkPolicy.deny_all(), secrets=secret("second")
    )
    assert fetch(fork.get_command(command.id)) == "200"
    assert [each["headers"]["authorization"] for each in internet.requests] == ["first", "second"]
    box.update(network=pinfold.NetworkPolicy.deny_all())
    assert fetch(command) == "refused"
