"""The Python reference is made from the signatures and docstrings of the public names."""

import ast
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from tools.reference.markdown import block, code, prose, table
from tools.reference.source import ancestors, definition, fields

_WIDTH = 92
_FORWARD_REFERENCE = re.compile(r"(: |-> |(?<!Literal)\[)'([^']+)'")
_CLIENT = """\
These are the names in `pinfold`. Each class that calls the server has a twin, such as
`AsyncSandbox`, whose methods are awaited. A `Duration` is seconds, a `timedelta` or text such as
`"10m"`, and a `Size` is bytes or text such as `"2G"`. An error has its class's default `code`,
unless its cause has a more exact one. [The guide](../guides/python.md) has examples."""
_AGENT_MODULES = (
    "pinfold.agent",
    "pinfold.workspace",
    "pinfold.workspace.tools",
    "pinfold.integrations.openai_agents",
)


def client() -> Iterator[str]:
    yield "# Python SDK"
    yield _CLIENT
    yield from _names(import_module("pinfold"), "##")


def agents() -> Iterator[str]:
    yield "# Python SDK for agents"
    for module in map(import_module, _AGENT_MODULES):
        yield f"## {module.__name__}"
        yield prose(module.__doc__)
        yield from _names(module, "###")


def _names(module: ModuleType, level: str) -> Iterator[str]:
    option_types: dict[str, type] = {}
    for name in sorted(module.__all__, key=lambda name: (name != "Sandbox", name.lower())):
        if name.startswith("Async"):
            continue
        # A sync class is derived from its async twin, which has the source.
        value = getattr(module, f"Async{name}", None) or getattr(module, name)
        if inspect.isclass(value):
            yield f"{level} {name}"
            yield from _class(name, value, f"{level}#", option_types)
        elif inspect.isfunction(value):
            yield f"{level} {name}"
            yield from _function(name, value, option_types, has_twin=False)
    for name, kind in option_types.items():
        yield f"{level} {name}"
        yield prose(kind.__doc__)
        yield _fields("Keyword", kind, [])


def _class(name: str, kind: type, level: str, option_types: dict[str, type]) -> Iterator[str]:
    has_twin = kind.__name__ != name
    members = {key: value for each in ancestors(kind) for key, value in vars(each).items()}
    yield prose(
        (kind.__doc__ or "").replace("`async with`", "`with`") if has_twin else kind.__doc__
    )
    if issubclass(kind, Exception):
        default = getattr(kind, "default_code", None)
        wire_code = f", and its default `code` is `{default}`" if default else ""
        yield f"It derives from `{kind.__base__.__name__}`{wire_code}."  # type: ignore[union-attr]
        return
    if not has_twin and "def __init__" in inspect.getsource(kind):
        yield from _function(name, members["__init__"], option_types, has_twin=False)
    public = {key: value for key, value in members.items() if not key.startswith(("_", "model_"))}
    yield _fields("Field", kind, [each for each in public.values() if isinstance(each, property)])
    for key, member in public.items():
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function) and key not in fields(kind):
            yield f"{level} {name}.{key}"
            yield from _function(key, function, option_types, has_twin=has_twin)


def _fields(heading: str, kind: type, properties: list[property]) -> str:
    rows = [
        (f"`{name}`", _type(field.annotation), _default(field.default), prose(field.docstring))
        for name, field in fields(kind).items()
    ]
    for each in properties:
        node = definition(each.fget)
        rows.append((f"`{node.name}`", _type(ast.unparse(node.returns)), "", prose(each.__doc__)))
    return table((heading, "Type", "Default", "Meaning"), rows)


def _type(annotation: str) -> str:
    text = _without_async(annotation.strip("'"))
    return f"`{text.replace(' | ', ' or ')}`" if "[" in text else code(text)


def _default(expression: str | None) -> str:
    return "" if expression is None or "(" in expression.removesuffix("()") else f"`{expression}`"


def _function(
    name: str, function: Any, option_types: dict[str, type], *, has_twin: bool
) -> Iterator[str]:
    function = inspect.unwrap(function)
    node = definition(function)
    arguments = [each for each in _split(ast.unparse(node.args)) if each not in ("self", "cls")]
    result = "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}"
    prefix = "async " * (isinstance(node, ast.AsyncFunctionDef) and not has_twin)
    signature = f"{prefix}{name}({', '.join(arguments)}){result}"
    if len(signature) > _WIDTH:
        signature = f"{prefix}{name}(\n" + "".join(f"    {a},\n" for a in arguments) + f"){result}"
    for options in re.findall(r"Unpack\[(\w+)\]", signature):
        option_types[options] = function.__globals__[options]
    signature = _FORWARD_REFERENCE.sub(r"\1\2", signature)
    yield block(_without_async(signature) if has_twin else signature)
    yield prose(function.__doc__)


def _split(arguments: str) -> list[str]:
    """Split a parameter list at the commas that lie outside all brackets."""
    parts: list[str] = []
    for piece in filter(None, arguments.split(", ")):
        if parts and sum(map(parts[-1].count, "[({")) > sum(map(parts[-1].count, "])}")):
            parts[-1] += f", {piece}"
        else:
            parts.append(piece)
    return [re.sub(r"(?<=\S)=", " = ", part, count=1) for part in parts]


def _without_async(text: str) -> str:
    """Give each async class its sync twin's name, and name it once where a union has both."""
    text = re.sub(r"\b(\w+) \| Async\1\b", r"\1", text)
    return re.sub(r"(?:\b|(?<=Abstract))Async(?=[A-Z])", "", text)
