import re
from typing import get_args

import pytest

from pinfold.control.events.notices import EventType
from tests.docs.commands import leaves, mistakes
from tests.docs.manual import PAGES, page
from tools import reference


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_current(name):
    stale = (reference.DIRECTORY / name).read_text() != reference.render(name)
    assert not stale, f"Run `{reference.COMMAND}`."


def test_every_command_is_in_the_reference():
    headings = page("docs/reference/cli.md").anchors
    assert [leaf for leaf in leaves() if "-".join(["pinfold", *leaf]) not in headings] == []


def test_every_setting_is_explained():
    unexplained = re.findall(r"^\| (`\S+`) \|.*\|  \|$", reference.render("settings.md"), re.M)
    assert unexplained == []


def test_every_type_of_event_is_in_the_reference():
    listed = set()
    for cell in re.findall(r"^\| (`\w+\..+?) \|", page("docs/reference/events.md").text, re.M):
        subject, *verbs = re.findall(r"\w+", cell)
        listed |= {f"{subject}.{verb}" for verb in verbs}
    assert listed == set(get_args(EventType))


@pytest.mark.parametrize("source", PAGES, ids=str)
def test_commands_named_in_prose_exist(source):
    named = [span for span in source.spans if span.startswith("pinfold ")]
    assert [span for span in named if mistakes(span.partition("|")[0].split()[1:])] == []


@pytest.mark.parametrize(
    ("line", "wrong"),
    [
        ("drive make cache", ["make"]),
        ("run --memroy=1G -itz -- ls --colour", ["--memroy", "-z"]),
        ("setup [--user NAME] [--usr NAME]", ["--usr"]),
    ],
)
def test_a_mistake_would_be_found(line, wrong):
    assert mistakes(line.split()) == wrong
