"""The public surface as text. `python -m tests.packaging.surface` writes it to `pinned/`.

A file has a heading for each name, command, route or schema, and below it one fact to a line, so
that whatever is added is a new line, and whatever is changed loses one.
"""

import collections.abc
import inspect
import json
import re
import types
import typing
from importlib import import_module
from pathlib import Path

from pinfold.cli.app import build
from pinfold.cli.parser import grammar
from pinfold.server.app import create_app
from tests.packaging.support import commands

PINNED = Path(__file__).with_name("pinned")
REGENERATE = "python -m tests.packaging.surface"
REQUIRED = " (required)"
"""Ends a fact that callers must supply, so even adding one breaks them."""

_MODULES = (
    "pinfold",
    "pinfold.agent",
    "pinfold.integrations.openai_agents",
    "pinfold.workspace",
    "pinfold.workspace.tools",
)
_PROTOCOLS = re.compile(r"__a?(enter|exit|iter|next)__")


def sdk():
    for module in map(import_module, _MODULES):
        for name in module.__all__:
            value, heading = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from _class(heading, value, module)
            else:
                yield heading, _signature(value) if callable(value) else []


def _class(heading, kind, module):
    ours = [each for each in kind.__mro__ if each.__module__.startswith("pinfold.")]
    bases = [each.__name__ for each in kind.__mro__[1:]]
    facts = [f"is a {base}" for base in bases if base in module.__all__ or "Error" in base]
    twin = getattr(module, f"Async{kind.__name__}", None)
    members, fields = {}, {}
    for each in reversed(ours):
        members |= vars(each)
        fields |= inspect.get_annotations(each)
    # Handles and records come from the SDK, so their constructors are its own.
    made_for_you = twin or kind.__name__.startswith("Async") or "raw" in fields
    if members.keys() & {"__init__", "__new__"} and not made_for_you:
        yield f"{heading}()", _signature(kind)[:-1]
    for name in sorted(members.keys() | fields.keys()):
        if name.startswith(("_", "model_")) and not _PROTOCOLS.fullmatch(name):
            continue
        member = inspect.getattr_static(kind, name, None)
        if twin or name.startswith("__"):  # tests/sdk holds a twin to the async signatures.
            facts.append(f".{name}")
        elif isinstance(member, property):
            facts.append(f".{name}: {_type(inspect.signature(member.fget).return_annotation)}")
        elif inspect.isroutine(member) and name not in fields:
            yield f"{heading}.{name}()", _signature(getattr(kind, name))
        elif issubclass(kind, Exception) and isinstance(member, str | int):
            facts.append(f".{name} = {member!r}")
        else:
            facts.append(f".{name}: {_type(fields[name])}" if name in fields else f".{name}")
    yield heading, facts


def _signature(function):
    signature, facts = inspect.signature(function), []
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    for number, each in enumerate(parameters, 1):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        place = "" if stars or each.kind == each.KEYWORD_ONLY else f"{number}. "
        default = REQUIRED if each.default is each.empty else f" = {_value(each.default)}"
        facts.append(
            f"{place}{stars}{each.name}: {_type(each.annotation)}{'' if stars else default}"
        )
    awaited = "awaitable " * inspect.iscoroutinefunction(function)
    return [*facts, f"-> {awaited}{_type(signature.return_annotation)}"]


def _value(value):
    plain = isinstance(value, str | bytes | int | float | tuple | None)
    return repr(value) if plain else "..."


def _type(hint):
    """The same in every version of Python, and whichever private module a class lives in."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _type(arguments[0])
    if origin is typing.Literal:
        return " | ".join(sorted(map(repr, arguments)))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(map(_type, arguments), key=lambda each: (each == "None", each)))
    if origin in (collections.abc.Generator, collections.abc.AsyncGenerator):
        arguments = arguments[:1]
    if origin:
        return _type(origin) + _type([*arguments])
    if isinstance(hint, list):
        return f"[{', '.join(map(_type, hint))}]"
    if isinstance(hint, typing.ForwardRef):
        return hint.__forward_arg__
    if hint in (None, type(None), ...):
        return "..." if hint is ... else "None"
    return hint if isinstance(hint, str) else hint.__name__


def cli():
    for path, command in commands(build([])):
        facts = []
        for each in command.parameters:
            if each in command.arguments:
                names = [f"argument {command.arguments.index(each) + 1}{'...' * each.is_list}"]
            else:
                value = "" if each.kind is bool else f" VALUE{'...' * each.is_list}"
                names = [f"{name}{value}" for name in each.spellings]
            default = f" = {each.default}" if each.default else ""
            ending = REQUIRED if each.default is grammar.REQUIRED else default
            facts += [f"{name}{ending}" for name in names]
            facts += [f"{names[0]} may be {choice}" for choice in each.choices]
        yield " ".join(["pinfold", *path]), facts


def http():
    document = create_app(plane=None, preview_url=str).openapi()
    schemas, sent = document["components"]["schemas"], []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            facts = []
            for each in operation.get("parameters", ()):
                name = f"{each['in']} {each['name']}"
                facts += _field(name, each["schema"], REQUIRED * each["required"])
            body = operation.get("requestBody", {})
            sent += _references(body)
            for media, each in body.get("content", {}).items():
                need = REQUIRED * body.get("required", False)
                facts += _field(f"takes {media}", each.get("schema", {}), need)
            for status, response in operation["responses"].items():
                for media, each in response.get("content", {}).items():
                    if status != "default":
                        facts += _field(f"gives {status} {media}", each.get("schema", {}), "")
            yield f"{path} {method.upper()}", facts
    for name in sent:  # It grows, until it has every schema that a request may hold.
        sent += [each for each in _references(schemas[name]) if each not in sent]
    for name, schema in schemas.items():
        facts = [f"may be {each}" for each in schema.get("enum", ())]
        for key, each in schema.get("properties", {}).items():
            need = REQUIRED if name in sent else " (always)"
            facts += _field(key, each, need * (key in schema.get("required", ())))
        yield f"schema {name}", facts


def _references(document):
    return re.findall(r'#/components/schemas/([^"]+)', json.dumps(document))


def _field(name, schema, need):
    choices = []

    def shape(schema):
        if not isinstance(schema, dict):
            return "any"
        choices.extend([schema["const"]] if "const" in schema else schema.get("enum", ()))
        if "$ref" in schema:
            return schema["$ref"].rpartition("/")[2]
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return " | ".join(map(shape, options))
        if inner := schema.get("items") or schema.get("additionalProperties"):
            return f"{schema['type']}[{shape(inner)}]"
        return schema.get("type", "any")

    default = f" = {json.dumps(schema['default'])}" if "default" in schema else ""
    return [f"{name}: {shape(schema)}{default}{need}", *(f"{name} may be {c}" for c in choices)]


PARTS = {"sdk": sdk, "cli": cli, "http": http}


def render(part):
    return "".join(
        "".join([f"{heading}\n", *(f"    {fact}\n" for fact in facts)])
        for heading, facts in sorted(PARTS[part]())
    )


def _compare(pinned, present):
    """What differs, as (breaking, added)."""
    before, after = _facts(pinned), _facts(present)
    breaking = [f"- {heading}  {fact}" for heading, fact in before if (heading, fact) not in after]
    added = []
    for heading, fact in after:
        if (heading, fact) not in before:
            demanded = fact.endswith(REQUIRED) and (heading, "") in before
            (breaking if demanded else added).append(f"+ {heading}  {fact}")
    return breaking, added


def _facts(text):
    facts = {}
    for line in text.splitlines():
        if not line.startswith(" "):
            heading, line = line, ""
        facts[heading, line.strip()] = None
    return facts


def complaint(pinned, present):
    breaking, added = _compare(pinned, present)
    if breaking:
        advice = (
            "This breaks users: they rely on each - line, and do not supply what is newly "
            f"required. Keep the old form working. If it still does, run `{REGENERATE}`."
        )
    else:
        advice = f"The public surface has grown. Regenerate its files with `{REGENERATE}`."
    return "\n".join([advice, *breaking, *added]) if breaking or added else None


if __name__ == "__main__":
    for part in PARTS:
        (PINNED / f"{part}.txt").write_text(render(part))
