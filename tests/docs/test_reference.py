import re

import pytest

from tests.docs.commands import leaves, mistakes
from tests.docs.manual import PAGES, page


def test_every_command_is_in_the_reference():
    listed = set()
    for cell in re.findall(r"^\| (`.+?) \|", page("docs/cli.md").text, re.M):
        spans = [tuple(span.split()) for span in re.findall(r"`(.+?)`", cell)]
        # "`image ls`, `pull`" names the group once.
        listed |= {name for words in spans for name in (words[:1], words[:2])}
        listed |= {(spans[0][0], words[0]) for words in spans}
    assert [" ".join(leaf) for leaf in leaves() if leaf not in listed] == []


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
