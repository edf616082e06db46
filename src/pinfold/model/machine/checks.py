"""The findings of `pinfold doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Check:
    """One thing that `pinfold doctor` looked at, what it found, and how to fix that."""

    name: str
    finding: str
    fix: str | None = None
    """None if all is well."""
    required: bool = True
    """Whether Pinfold cannot do its main job without the fix."""
