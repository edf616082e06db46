"""Every case of Vercel's Python client, with a record of which public members they reached."""

import asyncio
import functools
import inspect
import json
import os
import traceback
from pathlib import Path

import lifecycles  # noqa: F401
import processes  # noqa: F401
from flavours import CASES
from vercel import sandbox
from vercel.sandbox import sync

surface, used = set(), set()


def recorded(label, function):
    surface.add(label)

    @functools.wraps(function)
    def call(*arguments, **options):
        used.add(label)
        return function(*arguments, **options)

    return call


def is_vercels(function):
    return inspect.isfunction(function) and function.__module__.startswith("vercel.")


def record_members(kind):
    for name in dir(kind):
        member, label = inspect.getattr_static(kind, name), f"{kind.__name__}.{name}"
        # Every model inherits `to_api_dict`, which sends nothing.
        if name.startswith("_") or name == "to_api_dict" or label in surface:
            continue
        if isinstance(member, property) and is_vercels(member.fget):
            setattr(kind, name, member.getter(recorded(label, member.fget)))
        elif isinstance(member, classmethod | staticmethod) and is_vercels(member.__func__):
            setattr(kind, name, type(member)(recorded(label, member.__func__)))
        elif is_vercels(member) and not inspect.isabstract(kind):
            setattr(kind, name, recorded(label, member))


def record_exports(package):
    for name in package.__all__:
        export = getattr(package, name)
        if is_vercels(export):
            setattr(package, name, recorded(f"{package.__name__}.{name}", export))
        elif inspect.isclass(export) and not getattr(export, "_is_protocol", False):
            # What implements an abstract class is private, and stands for it.
            for kind in export.__subclasses__() if inspect.isabstract(export) else [export]:
                record_members(kind)


async def outcome(function, package):
    try:
        await function(package)
    except Exception:
        return traceback.format_exc()


def without_a_loop(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("The sync client suspended.")


async def in_one_loop():
    return {f"async-{name}": await outcome(each, sandbox) for name, each in CASES.items()}


record_exports(sandbox)
record_exports(sync)
cases = asyncio.run(in_one_loop())
cases |= {f"sync-{name}": without_a_loop(outcome(each, sync)) for name, each in CASES.items()}
report = {"cases": cases, "surface": list(surface), "used": list(used)}
Path(os.environ["REPORT"]).write_text(json.dumps(report))
