"""Asking before something that cannot go ahead unasked. Silence is never a yes."""

import sys
from collections.abc import Callable, Mapping

from pinfold.cli.display import printable
from pinfold.model.errors import PinfoldError


def tell(text: str) -> None:
    """`text` must already be safe for a terminal."""
    print(text, file=sys.stderr, flush=True)


def require_yes(
    question: str,
    *,
    otherwise: str,
    flag: str = "--yes",
    extras: Mapping[str, Callable[[], object]] | None = None,
) -> None:
    """Raises unless a person agrees. `otherwise` says what follows from a no.

    `extras` are further answers, such as "diff", which show more and then ask again.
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
