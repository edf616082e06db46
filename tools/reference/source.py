"""These helpers read what Python forgets at run time: fields' docstrings, and types as written."""

import ast
import inspect
import sys
import textwrap
from functools import cache
from typing import Any, NamedTuple, is_typeddict


class Field(NamedTuple):
    """A field of a class is described by the string that follows its annotation."""

    annotation: str
    default: str | None
    docstring: str


@cache
def definition(thing: Any) -> Any:
    """Return the syntax tree of a class or a function."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def ancestors(kind: type) -> list[type]:
    """Return Pinfold's classes among a class and its bases, the most general first."""
    if not kind.__module__.startswith("pinfold"):
        return []
    bases = kind.__bases__
    if is_typeddict(kind):  # It does not remember its bases.
        names = vars(sys.modules[kind.__module__])
        bases = tuple(names[ast.unparse(base)] for base in definition(kind).bases)
    return list(dict.fromkeys([*(each for base in bases for each in ancestors(base)), kind]))


def fields(kind: type) -> dict[str, Field]:
    """Return the public annotated fields of a class, inherited ones included."""
    found: dict[str, Field] = {}
    for each in ancestors(kind):
        body = definition(each).body
        for node, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign) and (name := ast.unparse(node.target))[0] != "_":
                text = _string(following) or (found[name].docstring if name in found else "")
                default = ast.unparse(node.value) if node.value else None
                found[name] = Field(_plain(node.annotation), default, text)
    return found


def _string(node: ast.stmt | None) -> str:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return str(node.value.value) if is_text else ""  # type: ignore[union-attr]


def _plain(annotation: ast.expr) -> str:
    match annotation:
        case ast.Subscript(value=ast.Name("Annotated"), slice=ast.Tuple([first, *_])):
            return _plain(first)
        case ast.Constant(str(text)):
            return text
    return ast.unparse(annotation)
