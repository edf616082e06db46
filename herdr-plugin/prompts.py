"""Asks questions in a popup, which takes all of Herdr's keys and so must not wait for ever."""

import select
import sys

PATIENCE_SECONDS = 60


def ask(question: str) -> str:
    """Return the line that was typed, which is empty if none came in time."""
    print(question, end=" ", flush=True)
    ready, _, _ = select.select([sys.stdin], [], [], PATIENCE_SECONDS)
    return sys.stdin.readline().strip() if ready else ""
