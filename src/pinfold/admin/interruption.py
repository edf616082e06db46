"""Runs a command's long work so that it cleans up, whichever signal stops it."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` like `asyncio.run`, but let SIGTERM and SIGHUP cancel it as Ctrl-C does."""

    def interrupt(*_: object) -> None:
        signal.raise_signal(signal.SIGINT)

    # A shell's background job ignores SIGINT, and asyncio then leaves it alone.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # Under nohup, it stays ignored.
            signal.signal(number, interrupt)
    return asyncio.run(work)
