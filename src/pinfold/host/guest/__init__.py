"""This is the host's end of the link to a session's PID 1. Nothing that it sends is trusted."""

from pathlib import Path

GUEST_PROGRAM = Path(__file__).with_name("pinfold-guest")
