"""Gets ready the engine that a command line asks for."""

from collections.abc import Callable
from contextlib import ExitStack

from pinfold.cli.output.display import notify, progress
from pinfold.sdk.transport.client import Client


def prepare_engine(engine: str | None, image: str | None, client: Client) -> None:
    """Set up microVMs at their first use, and show the steps.

    The server would do this by itself, but would show no progress for a minute or two.
    """
    if engine != "microvm":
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
        notify(ready.warning)
