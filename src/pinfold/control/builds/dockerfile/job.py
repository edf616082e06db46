"""Makes a plan in a helper process, within limits, and carries the plan back as JSON.

A few lines of a hostile Dockerfile can ask for any amount of memory or time, and the parser's
expressions hold Python's lock while they run, so a thread of the server would not do.
"""

import dataclasses
import json
import resource
import signal
import sys
from typing import Any

from pinfold.control.builds.dockerfile import stages, steps
from pinfold.control.builds.dockerfile.evaluation import evaluate
from pinfold.control.builds.dockerfile.refusals import blaming
from pinfold.control.builds.dockerfile.syntax import MAX_STAGES, parse
from pinfold.host.confined.questions import ask
from pinfold.model.units import MIB, format_size

MAX_PLAN_BYTES = 8 * MIB
_MAX_MEMORY_BYTES = 256 * MIB
_RECORDS = {
    name: kind
    for module in (stages, steps)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


def make_plan(
    text: str, name: str, args: dict[str, str], target: str | None, architecture: str, seconds: int
) -> str:
    """Return a plan for `load_plan`. It asks the server for each base's settings."""
    _limit_this_process(seconds)
    with blaming(name, None):
        plan = evaluate(
            parse(text, name),
            args=args,
            target=target,
            architecture=architecture,
            config_of=lambda reference, line: ask([reference, line]),
        )
        if len(dumped := json.dumps(_flatten(plan))) > MAX_PLAN_BYTES:
            raise ValueError(
                f"its steps and settings come to more than {format_size(MAX_PLAN_BYTES)}. "
                "Move long variables and heredocs into files"
            )
    signal.setitimer(signal.ITIMER_PROF, 0)
    return dumped


def load_plan(dumped: str) -> stages.Plan:
    plan: stages.Plan = _rebuild(json.loads(dumped))
    return plan


def _limit_this_process(seconds: int) -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError(f"reading this takes more than {seconds} seconds. Simplify it")

    # The timer lets the error name a line. The kernel's limit holds if Python never gets to it.
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds + 5, seconds + 5))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    # Each stage may be evaluated from within the next.
    sys.setrecursionlimit(12 * MAX_STAGES)


def _flatten(value: Any) -> Any:
    """Spell a record or a tuple as a list that starts with its type's name."""
    if isinstance(value, tuple):
        return ["tuple", *map(_flatten, value)]
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return [type(value).__name__, *map(_flatten, fields)]
    return value


def _rebuild(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *members = value
    rebuilt = tuple(map(_rebuild, members))
    return rebuilt if kind == "tuple" else _RECORDS[kind](*rebuilt)
