"""This is the part of a terminal emulation that runs in the confined helper."""

import atexit  # noqa: F401  (The library imports it late, when a helper no longer can.)
import base64
import resource
import sys

from pinfold.host.screens.emulator import Emulator
from pinfold.host.screens.painting import paint
from pinfold.host.screens.steps import SIZE, Step, unpack
from pinfold.model.units import GIB

_LIMITS = {resource.RLIMIT_CPU: 10, resource.RLIMIT_DATA: GIB // 2, resource.RLIMIT_CORE: 0}


def replay(cols: int, rows: int, view: str) -> list[str]:
    """Replay the steps on standard input, and return the view and the state in base64."""
    for kind, most in _LIMITS.items():
        resource.setrlimit(kind, (most, most))
    emulator = Emulator(cols, rows)
    for step, payload in unpack(sys.stdin.buffer):
        match step:
            case Step.RESTORE:
                emulator.restore(payload)
            case Step.OUTPUT:
                emulator.feed(payload)
            case Step.RESIZE:
                emulator.resize(*SIZE.unpack(payload))
    state, shown = emulator.state(), b""
    if view == "paint":
        shown = paint(emulator)
    elif view == "text":
        shown = emulator.text().encode()
    return [base64.b64encode(each).decode() for each in (shown, state)]
