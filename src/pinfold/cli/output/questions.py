"""Asks the user before a command does something that it cannot take back."""

import sys
from collections.abc import Callable, Mapping

from pinfold.cli.output.display import printable
from pinfold.model.errors import PinfoldError


def require_yes(
    question: str,
    *,
    otherwise: str,
    flag: str = "--yes",
    extras: Mapping[str, Callable[[], object]] | None = None,
) -> None:
    """Ask a yes/no question, and raise on a no. Without a terminal, raise and suggest `flag`.

    `otherwise` is the error's message. `extras` are further answers, such as "diff", which
    show more and then ask again.
    """
    if not sys.stdin.isatty():
        raise PinfoldError(
            f"{otherwise} There is no terminal to ask at: add {flag} to agree.",
            code="confirmation_required",
        )
    shows = {key: show for word, show in (extras or {}).items() for key in (word, word[0])}
    prompt = f"{printable(question)} [{'/'.join(['y', 'N', *(extras or ())])}] "
    while True:
        print(prompt, end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline().strip().lower()
        if answer in ("y", "yes"):
            return
        if answer not in shows:
            raise PinfoldError(otherwise, code="declined")
        shows[answer]()


def confirm(question: str) -> None:
    """Ask before deleting, as `require_yes` does, but let a script go ahead unasked."""
    if sys.stdin.isatty():
        require_yes(question, otherwise="Not deleted.")
