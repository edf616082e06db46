"""Defines what a build reports as it goes, and the error of a step that fails."""

from collections.abc import Sequence
from dataclasses import dataclass

from pinfold.model.errors import InvalidRequestError, PinfoldError

_SHOWN_LINES = 20


@dataclass(frozen=True)
class BuildEvent:
    """Is one piece of a build's progress. `str` gives it as text to print with `end=""`.

    The text comes from the Dockerfile and its commands, so screen it before a terminal sees it.
    """

    kind: str
    """It is a `step` that begins, a `cached` one, a step's `output`, a `status` or a `warning`."""
    text: str

    def __str__(self) -> str:
        forms = {"output": "{}", "cached": "{} (cached)\n", "warning": "Warning: {}\n"}
        return forms.get(self.kind, "{}\n").format(self.text)


class BuildError(InvalidRequestError):
    """A step of a build failed. The message has its line, its last output and a shell command."""

    default_code = "step_failed"

    summary: str
    """The line, the instruction and what went wrong."""
    line: int
    exit_code: int | None
    """The command's exit code, if the step was a `RUN` whose command started."""
    output: str
    """The last 4 KiB of what the step printed."""
    refused: Sequence[str]
    """The hosts that the network policy kept the step from."""
    snapshot_id: str | None
    """A snapshot of the files as the step left them. It lasts a day, or until the next build."""
    shell: str | None
    """The command that gives a shell in those files."""


def as_build_error(error: PinfoldError) -> BuildError:
    details = error.details
    output, shell = details.get("output", ""), details.get("shell")
    lines = [error.message, *output.splitlines()[-_SHOWN_LINES:]]
    lines += [f"For a shell at that point: {shell}"] if shell else []
    failure = BuildError("\n".join(lines), details=details)
    failure.summary, failure.line = error.message, details["line"]
    failure.exit_code, failure.output = details.get("exitCode"), output
    failure.refused = details.get("refused", ())
    failure.snapshot_id, failure.shell = details.get("snapshotId"), shell
    return failure
