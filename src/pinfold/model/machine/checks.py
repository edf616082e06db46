"""Describes the findings of `pinfold doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Check:
    """A check is one thing that `pinfold doctor` looked at, with its finding and any fix."""

    name: str
    finding: str
    fix: str | None = None
    """How to fix the problem, or None if all is well."""
    required: bool = True
    """Whether Pinfold cannot do its main job without the fix."""
