"""Vercel's Python client, async and sync, unedited. The cases are in python/."""

import re

import pytest

from tests.system.vercel.shell import HERE, PINNED_AND_NEWEST, assert_passed
from tests.system.vercel.sites import SITES, serving_sites

CASES = [
    f"{flavour}-{name}"
    for flavour in ("async", "sync")
    for path in sorted(HERE.glob("python/*.py"))
    for name in re.findall(r"^@case\nasync def (\w+)", path.read_text(), re.M)
]


@pytest.fixture(scope="module", params=PINNED_AND_NEWEST)
def report(shell, python_with, request):
    shell.clean()
    with serving_sites(shell.internet):
        return shell.report(python_with(request.param), HERE / "python")


@pytest.mark.parametrize("case", CASES)
def test_case(report, case):
    assert_passed(report, case)


def test_every_public_member_was_used(report):
    known = {"vercel.sandbox.get_drive", "Sandbox.cwd", "SyncProcess.kill"}
    assert known < set(report["surface"])
    assert sorted(set(report["surface"]) - set(report["used"])) == []


def test_no_other_host_was_looked_up(report):
    assert report["looked_up"] == set(SITES)
