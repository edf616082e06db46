"""`--engine`, and the set-up that its first use needs."""

import enum
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated

import typer

from pinfold.cli.display import complain, progress
from pinfold.sdk.transport.client import Client


class EngineName(enum.StrEnum):
    container = "container"
    microvm = "microvm"


Engine = Annotated[
    EngineName | None, typer.Option("--engine", help="microvm gives it a kernel of its own.")
]


def prepare_engine(engine: str | None, image: str | None, client: Client) -> None:
    """The server would do this by itself, but with nothing to show for a minute or two."""
    if engine != EngineName.microvm:
        return
    from pinfold.sdk.admin.engines import Engines

    with ExitStack() as stack:
        shown: list[Callable[[str], None]] = []

        def show(step: str) -> None:
            if not shown:
                shown.append(stack.enter_context(progress()))
            shown[0](step)

        ready = Engines.prepare_microvm(image=image, progress=show, client=client)
    if shown and ready.warning:
        complain(ready.warning)
