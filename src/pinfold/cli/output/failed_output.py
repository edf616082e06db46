"""Shows the end of what a build's step, an install or a project's own command printed."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.cli.output.display import print_stderr, printable
from pinfold.model.errors import PinfoldError
from pinfold.sdk.builds.records import BuildError

_SHOWN_LINES = 20
_MOST_HOSTS = 8


@contextmanager
def showing_failed_output(*, unless_shown: bool = False) -> Iterator[None]:
    """Print the end of a command's output if the block fails because of it.

    With `unless_shown`, the block shows all output as it comes, except for that of services.
    """
    try:
        yield
    except PinfoldError as error:
        is_shown = unless_shown and error.code != "service_failed"
        if not is_shown and (quoted := quoted_tail(error.details.get("output", ""))):
            print_stderr(quoted)
        if not isinstance(error, BuildError):
            raise
        message = error.summary
        if error.refused:
            message += f" The network policy refused {', '.join(error.refused[:_MOST_HOSTS])}."
        if error.shell:
            message += f" For a shell at that point: {error.shell}"
        raise PinfoldError(message, code=error.code) from None


def quoted_tail(output: str) -> str:
    lines = output.rstrip().splitlines()[-_SHOWN_LINES:]
    return "\n".join(f"  | {printable(line.expandtabs())}" for line in lines)
