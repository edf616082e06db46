"""A command takes as many arguments as Linux allows, and its record stays small."""

import hashlib

import pytest

import pinfold
from tests.support.api import refusal

DIGEST = ("sh", "-c", 'printf %s "$@" | sha256sum', "sh")


def digest_of(arguments):
    return f"{hashlib.sha256(''.join(arguments).encode()).hexdigest()}  -\n"


@pytest.mark.parametrize(
    "arguments",
    [["\x01" * 131_071] * 15, ["é" * 60_000] * 16, [f"file-{n}" for n in range(90_000)]],
    ids=["escaped", "accented", "many"],
)
def test_they_arrive_whole_and_the_listing_stays_small(box, arguments):
    assert box.run(*DIGEST, *arguments).stdout == digest_of(arguments)
    listing = box.api.request("GET", f"{box.session_path}/cmd")
    assert len(listing.content) < 400_000
    recorded = listing.json()["commands"][0]["args"]
    assert (recorded[:3], "cut short" in recorded[-1]) == ([*DIGEST[1:]], True)


def test_the_cli_and_a_terminal_pass_them_on(server, box):
    arguments = [str(n) * 100_000 for n in range(10)] + ["-" * 100_000]
    assert server.cli("exec", box.name, "--", *DIGEST, *arguments).stdout == digest_of(arguments)
    sandbox = pinfold.Sandbox.get(
        box.name, client=pinfold.Client(url=server.url, token=server.token)
    )
    assert sandbox.terminals.start(["true", *arguments]).wait() == 0


def test_a_key_tells_apart_arguments_that_differ_only_at_the_end(box):
    start = ["x" * 100_000] * 2
    first = box.start("true", *start, "a", idempotencyKey="k")
    assert box.start("true", *start, "a", idempotencyKey="k") == first
    assert refusal(box.start, "true", *start, "b", idempotencyKey="k").status == 409


@pytest.mark.parametrize(
    "arguments", [["x" * 131_072], ["x" * 100_000] * 70, ["x" * 100_000] * 140]
)
def test_more_than_linux_allows_is_refused(box, arguments):
    assert refusal(box.run, "true", *arguments).status == 413
