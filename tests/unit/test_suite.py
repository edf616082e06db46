"""The suite's own lists name things that exist, so that a rename cannot quietly drop a test."""

import re

import pytest

from tests.support.checkout import CHECKOUT
from tests.support.mortal import STEPS
from tests.support.order import LONGEST
from tests.support.second_pass import CHOSEN
from tests.support.server import Server


def test_each_test_that_is_chosen_for_microvms_exists():
    for path, patterns in CHOSEN.items():
        source = (CHECKOUT / "tests/system" / path).read_text()
        starts = [re.match(r"\w*", pattern)[0] for pattern in patterns.split()]
        assert [start for start in starts if f"def test_{start}" not in source] == [], path


def test_each_file_that_runs_first_exists():
    assert [path for path in LONGEST if not (CHECKOUT / "tests" / path).exists()] == []


def test_each_step_after_which_the_server_is_killed_exists():
    steps = [(owner, name) for owner, names in STEPS.items() for name in names]
    assert [step for step in steps if not hasattr(*step)] == []


def test_a_unit_test_is_refused_a_server(start_server):
    for ask in (Server, start_server):
        with pytest.raises(pytest.fail.Exception, match=r"Move it to tests/system"):
            ask()
