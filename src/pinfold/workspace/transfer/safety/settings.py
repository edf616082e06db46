"""This module lists the values in a file of settings, each with the name that it is set under.

One loose grammar reads JSON, YAML, TOML, INI and HCL, also where they are malformed. It drops
nothing but punctuation, so whatever it does not understand comes out as a value with no name.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_QUOTED = r"\"(?:\\.|[^\"\\\n]){0,2000}+\"|'[^'\n]{0,2000}+'"
_PART = re.compile(
    rf"""
      (?<!\S)(?:\#|;|//(?!\S))(?P<comment>.*)
    | ^\[(?P<section>[A-Za-z][\w .:@/-]{{0,200}})\][ \t]*$
    | (?P<name>{_QUOTED}|(?://[\w.:/@-]{{1,200}}:|@[\w-]{{1,200}}:)?[\w$@./-]{{1,200}}+(?:\[\])?)
      (?:[ \t]++=|=(?!=|$)|[ \t]*+:(?!\S)|(?<=["'])[ \t]*+:)
    | ^[ \t]*+(?P<word>{_QUOTED}|[\w.-]{{2,200}}+)[ \t]++(?=[^\s=:\#])
    | (?P<quoted>{_QUOTED})
    | (?P<mark>^---$|-(?!\S)|\[|\{{(?!\{{)|[\]}},\n])
    | (?P<plain>(?=\S)(?:[$\#{{]\{{[^{{}}\n]{{0,200}}\}}+|[^\s,\]}}]|[ \t]++(?![\#\n]))++)
    """,
    re.MULTILINE | re.VERBOSE,
)


class Setting(NamedTuple):
    """A setting is one value or comment. Each name also comes by itself, with an empty value."""

    name: str
    value: str
    is_comment: bool = False


def settings(text: str) -> Iterator[Setting]:
    """Yield every name, value and comment of `text`. A list's items take the list's name."""
    name, heading, lists = "", "", [""]
    for part in _PART.finditer(text):
        kind = part.lastgroup or ""
        found = part[kind]
        if kind == "comment":
            # After a name, it may be a password that starts with the mark.
            yield Setting(name, found.lstrip("#;").rstrip(), is_comment=name == lists[-1])
        elif kind in ("name", "word", "section"):
            name = heading = found.strip("\"'")
            yield Setting(name, "")
        elif kind != "mark":
            yield Setting(name, found[1:-1] if kind == "quoted" else found.strip())
            name = lists[-1]
        elif found in "[{":
            lists.append(name := name if found == "[" else "")
        else:
            if found in "]}" and len(lists) > 1:
                lists.pop()
            name = heading if found == "-" else lists[-1]
