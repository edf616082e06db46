"""How many requests a command makes, and that it asks the server for no more than it needs."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest

import pinfold
from tests.support.relay import Relay
from tests.support.server import TINY

SANDBOXES = "/v2/sandboxes"
SNAPSHOTS = f"{SANDBOXES}/snapshots"


@pytest.fixture
def watched(cli, server):
    """Runs a command, and gives its output and the method, path and filters of each request."""

    def run(*arguments):
        with Relay(server.url) as relay:
            cli.env |= {"PINFOLD_URL": relay.url, "PINFOLD_TOKEN": server.token}
            output = cli(*arguments).stdout.decode()
        requests = []
        for method, target in re.findall(r"([A-Z]+) (/\S*) HTTP/1.1", relay.sent.decode()):
            url = urlsplit(target)
            query = {
                k: v for k, v in parse_qs(url.query).items() if not k.startswith(("lim", "sort"))
            }
            requests.append((method, url.path, query))
        return output, requests

    return run


@pytest.fixture
def stopped(client, unique):
    """Three stopped sandboxes, each with a snapshot that expires."""
    made = []
    for number in range(3):
        tags = {"test": unique, "number": str(number)}
        options = {"image": TINY, "tags": tags, "snapshot_expiration": "2d", "client": client}
        made.append(pinfold.Sandbox.create(f"{unique}-{number}", **options))
        made[-1].stop()
    yield made
    for each in made:
        each.delete(snapshots="all", missing_ok=True)


def test_ls_makes_one_request_for_a_page(watched, stopped, unique):
    output, requests = watched("ls", "--prefix", unique)
    assert output.count("stopped (files expire in ") == 3
    assert requests == [("GET", SANDBOXES, {"namePrefix": [unique]})]


def test_the_server_filters_by_every_tag(watched, stopped, unique):
    output, requests = watched("ls", "-q", "--tag", f"test={unique}", "--tag", "number=1")
    assert output == f"{unique}-1\n"
    assert requests == [("GET", SANDBOXES, {"tags": [f"test:{unique}", "number:1"]})]


def test_rm_asks_about_one_sandbox_alone(watched, stopped):
    name = stopped[0].name
    _, (found, deleted, kept) = watched("rm", name)
    assert (found[:2], deleted[:2]) == (("GET", f"{SANDBOXES}/{name}"), ("DELETE", found[1]))
    assert kept == ("GET", SNAPSHOTS, {"name": [name], "pinfoldStatus": ["created"]})


def test_the_snapshot_commands_list_only_what_they_show(watched, stopped):
    name, snapshot = stopped[0].name, stopped[0].info.snapshot_id

    def lists(*arguments):
        output, requests = watched("snapshot", *arguments)
        return output.split()[-1:], [
            query for _, path, query in requests if path in (SANDBOXES, SNAPSHOTS)
        ]

    resumers = {"pinfoldSnapshotId": [snapshot]}
    assert lists("ls", name) == ([name], [{"name": [name], "pinfoldStatus": ["created"]}, resumers])
    assert lists("tree", name) == ([name], [{"pinfoldFamilyOf": [snapshot]}, resumers])
    assert lists("rm", snapshot) == ([], [resumers])


def test_run_creates_runs_and_deletes_in_a_request_each(watched):
    _, requests = watched("run", "--image", TINY, "--", "true")
    assert [method for method, _, _ in requests] == ["POST", "POST", "DELETE"]
