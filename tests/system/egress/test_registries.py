"""The package clients against the machine's real registries. No other test leaves its namespace."""

import pytest

from tests.support.probes import log_of

INSTALLS = {
    "pip": "pip install six && python3 -c 'import six'",
    "npm": "npm install is-number && node -e 'require(\"is-number\")'",
    "apt": "sudo apt-get update && sudo apt-get install hello && hello",
}


@pytest.mark.slow
def test_packages_install_unless_the_policy_forbids(start_server):
    server = start_server("[network]", image=False)
    server.cli("setup")
    server.connect()

    def install(**body):
        box = server.api.create(image="default", timeout=600_000, **body)
        started = {
            name: box.start("sh", "-c", script, timeout=240_000)
            for name, script in INSTALLS.items()
        }
        ended = {name: box.finish(command) for name, command in started.items()}
        print(body, {name: ran.command["durationMs"] for name, ran in ended.items()})
        return box, ended.values()

    for body in ({}, {"networkPolicy": {"presets": ["pypi", "npm", "apt"]}}):
        box, results = install(**body)
        for ran in results:
            assert ran.code == 0, ran
        assert not [each for each in log_of(box) if each["verdict"] == "blocked"]

    box, results = install(networkPolicy={"mode": "deny-all"})
    for ran in results:
        assert ran.code in (1, 100), ran
    assert {each["verdict"] for each in log_of(box)} == {"denied"}
