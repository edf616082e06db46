import stat
from collections import defaultdict
from typing import NamedTuple

import pytest

from pinfold.model import build_context
from pinfold.model.build_context import paths_read
from pinfold.model.errors import TooLargeError


class Node(NamedTuple):
    mode: int
    target: str = ""


def children_of(*paths):
    """A directory ends in a slash, and a link is `path>target`."""
    children = defaultdict(dict)
    for each in paths:
        path, _, target = each.partition(">")
        mode = stat.S_IFLNK if target else stat.S_IFDIR if path.endswith("/") else stat.S_IFREG
        directory, _, name = path.rstrip("/").rpartition("/")
        children[directory][name] = Node(mode, target)
    return children.__getitem__


TREE = children_of(
    *("a/", "a/x.py", "a/b/", "a/b/x.py", "a/b/y", "a/out>../c", "c", "[d]"),
    *("relative>a/b", "absolute>/a/b/y", "above>../../c", "loop>loop/loop", "broken>nowhere"),
)


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("/c", "c"),
        ("/missing/c", ""),
        ("/a", "a a/x.py a/b a/b/x.py a/b/y a/out"),
        ("/a/*.py", "a a/x.py"),
        ("/a/./b/y", "a a/b a/b/y"),
        ("/a/out", "a a/out c"),
        ("/relative/y", "relative a a/b a/b/y"),
        ("/absolute", "absolute a a/b a/b/y"),
        ("/above", "above c"),
        ("/loop/x", "loop"),
        ("/broken", "broken"),
        (r"/\[d]", "[d]"),
        ("/a/**/x.py", "a a/x.py a/b a/b/x.py a/out c"),
    ],
)
def test_a_pattern_reads_its_matches_and_what_leads_to_them(pattern, read):
    assert paths_read([pattern], TREE) == set(read.split())


def test_hostile_patterns_and_links_get_a_bounded_search(monkeypatch):
    monkeypatch.setattr(build_context, "_MAX_LOOKS", 1000)
    with pytest.raises(TooLargeError, match="wildcards"):
        paths_read(["/*" * 100], children_of(*(f"{n}>." for n in range(20))))
