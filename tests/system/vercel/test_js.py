"""Vercel's JS client, unedited. The cases are in js/."""

import pytest

from tests.system.vercel.shell import PINNED_AND_NEWEST, assert_passed, js_cases
from tests.system.vercel.sites import SITES, serving_sites


@pytest.fixture(scope="module", params=["3", *PINNED_AND_NEWEST])
def report(shell, js_with, request):
    js = js_with(request.param)
    shell.clean()
    with serving_sites(shell.internet):
        found = shell.report("node", js / "client.js")
    return found | {"requests": list(shell.internet.requests)}


@pytest.mark.parametrize("case", js_cases("sandboxes.js", "commands.js", "files.js", "storage.js"))
def test_case(report, case):
    assert_passed(report, case)


def test_the_cases_of_later_versions(report, request):
    later = set(js_cases("later.js"))
    assert later <= set(report["cases"]) or request.node.callspec.params["report"] == "3"
    for case in later & set(report["cases"]):
        assert_passed(report, case)


def test_every_public_member_was_used(report):
    assert {"Sandbox.create", "Session#cwd", "FileSystem#stat"} < set(report["surface"])
    assert set(report["surface"]) - set(report["used"]) == set()


def test_the_brokered_header_arrived(report):
    [request] = [each for each in report["requests"] if each["path"] == "/private"]
    assert request["headers"]["x-key"] == "s3cret"


def test_no_other_host_was_looked_up(report):
    assert report["looked_up"] == set(SITES)
