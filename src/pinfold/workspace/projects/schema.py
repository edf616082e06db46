"""Checks a TOML table against the keys that it may have."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pinfold.model.errors import InvalidRequestError


class Shape(NamedTuple):
    """A shape is a rule for a value, with the words that describe it in an error."""

    description: str
    fits: Callable[[Any], bool]


def text(description: str = "text in quotes", pattern: str = r"[^\0]+") -> Shape:
    return Shape(
        description, lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))
    )


def number(lowest: int, highest: int) -> Shape:
    return Shape(
        f"a whole number from {lowest} to {highest}",
        lambda value: type(value) is int and lowest <= value <= highest,
    )


def list_of(item: Shape, *, least: int = 0) -> Shape:
    return Shape(
        f"a list in [ ], where each item is {item.description}",
        lambda value: (
            isinstance(value, list) and len(value) >= least and all(map(item.fits, value))
        ),
    )


TABLE = Shape("a table", lambda value: isinstance(value, dict))
TEXTS = list_of(text())
DOMAINS = list_of(text("a domain, with no scheme, port or path", r"[A-Za-z0-9_*.-]+"))


def nearest(word: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), [*valid], n=1, cutoff=0)[0]


def check(
    table: Mapping[str, Any], shapes: Mapping[str, Shape], where: str = "", *, required: str = ""
) -> None:
    """Raise unless `table` fits. `where` is its own name and a dot. No error quotes a value."""
    for key, value in table.items():
        if key not in shapes:
            raise InvalidRequestError(
                f"there is no key {where + key!r}. The nearest is "
                f"{where + nearest(key, shapes)!r}; the valid ones there are {', '.join(shapes)}."
            )
        if not shapes[key].fits(value):
            raise InvalidRequestError(f"{where}{key} must be {shapes[key].description}.")
    if required and required not in table:
        raise InvalidRequestError(f"{where}{required} is missing.")
