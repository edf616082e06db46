"""The registry adds, finds, restarts and removes the services of sandboxes."""

from dataclasses import dataclass

from pinfold.control.catalog import Catalog
from pinfold.control.commands.history import CommandHistory
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.services.lineup import Lineups
from pinfold.control.services.runner import Runner
from pinfold.control.sessions.registry import Sessions
from pinfold.model.errors import SandboxStoppedError, UnavailableError
from pinfold.model.records import Sandbox

_TOLERATED_FAILURES = 2
"""How many failures in a row a visitor waits through, since a first start may fail by chance."""


@dataclass(frozen=True, slots=True)
class Services:
    """Changes a sandbox's services under its lock, and waits for them outside it."""

    _catalog: Catalog
    _history: CommandHistory
    _sessions: Sessions
    _sandboxes: Sandboxes
    _lineups: Lineups

    async def wait_for_port(self, sandbox: Sandbox, port: int) -> None:
        """Wait until the service on a port of a running sandbox is ready, if it has one there.

        This raises `service_failed` once the service has ended for good or is in a crash loop. The
        caller limits the wait.
        """
        if (service := sandbox.config.service_on(port)) is None:
            return
        while (runner := self._lineups.runner(sandbox.session_id, service.name)) is not None:
            await runner.until(lambda: _is_decided(runner))
            if runner.status == "ready":
                return
            if runner.status != "stopped":
                why = runner.failure.message if runner.failure else "It has finished."
                message = f"The service {service.name!r} does not run. {why}"
                raise UnavailableError(message, code="service_failed")
            # Whatever stops a service holds the lock until it has been replaced, if it is.
            async with self._sandboxes.settled(sandbox.project, sandbox.name):
                if self._lineups.runner(sandbox.session_id, service.name) is runner:
                    break
        raise SandboxStoppedError(f"The service {service.name!r} was stopped before it was ready.")


def _is_decided(runner: Runner) -> bool:
    is_looping = runner.status == "restarting" and runner.failures > _TOLERATED_FAILURES
    return is_looping or runner.status in ("ready", "finished", "failed")
