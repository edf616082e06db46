"""Terminals that outlive their clients."""

from pathlib import Path

from pinfold.control.context import Context
from pinfold.control.sessions import Sessions


class Terminals:
    def __init__(self, context: Context, sessions: Sessions, home: Path) -> None:
        self._context = context
        self._sessions = sessions
