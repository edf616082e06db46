"""Callers wait for a service with these functions, which differ in how much failure they bear."""

import asyncio
import contextlib

from pinfold.control.services.logs import last_words
from pinfold.control.services.runner import Runner
from pinfold.control.services.runs import unsettled_s
from pinfold.model.errors import (
    ConflictError,
    InvalidRequestError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.units import format_duration

_BORNE_FAILURES = 2
"""The failures in a row that are waited through, since a service may start before what it needs."""


async def until_started(runner: Runner, wait_ms: int) -> None:
    """Wait for a service that the caller has just started. Its first failure is raised."""
    await _wait(runner, wait_ms, borne_failures=0)


async def until_ready(runner: Runner, wait_ms: int) -> None:
    """Wait for a service that started with its session. A crash loop is raised."""
    await _wait(runner, wait_ms, borne_failures=_BORNE_FAILURES)


async def until_ended(runner: Runner, wait_ms: int) -> None:
    """Wait until a service has finished or failed for good, or until the time is up."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(wait_ms / 1000):
            await runner.until(lambda: runner.status in ("finished", "failed"))


async def until_visitable(runner: Runner) -> None:
    """Wait on behalf of a visitor, who needs only the port, and must not see the output."""
    await runner.until(lambda: _is_decided(runner, _BORNE_FAILURES))
    if runner.status == "stopped":
        raise SandboxStoppedError(_stopped(runner))
    if runner.status not in ("ready", "finished"):
        raise UnavailableError(_failed(runner), code="service_failed")


async def _wait(runner: Runner, wait_ms: int, *, borne_failures: int) -> None:
    service = runner.service
    try:
        async with asyncio.timeout(wait_ms / 1000):
            while True:
                await runner.until(lambda: _is_decided(runner, borne_failures))
                if runner.status != "ready" or await _stays_ready(runner):
                    break
    except TimeoutError:
        port = f": nothing listens on port {service.port} of its loopback" if service.port else ""
        raise ConflictError(
            f"The service {service.name!r} is not ready after {format_duration(wait_ms)}{port}. "
            "It goes on starting.",
            code="service_not_ready",
            details=_output(runner),
        ) from None
    if runner.status == "stopped":
        # This is no 410, after which a client would resume the sandbox and repeat its call.
        raise ConflictError(_stopped(runner), code="service_stopped")
    if runner.status not in ("ready", "finished"):
        is_refused = isinstance(runner.refusal, InvalidRequestError)
        code = runner.refusal.code if runner.refusal and is_refused else "service_failed"
        raise InvalidRequestError(_failed(runner), code=code, details=_output(runner))


async def _stays_ready(runner: Runner) -> bool:
    """Wait out a run's first moment, in which a program may open its port and then give up."""
    assert runner.run
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(unsettled_s(runner.run)):
            await runner.until(lambda: runner.status != "ready")
    return runner.status == "ready"


def _is_decided(runner: Runner, borne_failures: int) -> bool:
    is_looping = runner.status == "restarting" and runner.failures > borne_failures
    return is_looping or runner.status in ("ready", "finished", "failed")


def _stopped(runner: Runner) -> str:
    return f"The service {runner.service.name!r} was stopped before it was ready."


def _failed(runner: Runner) -> str:
    assert runner.failure
    return f"The service {runner.service.name!r} failed. {runner.failure.message}"


def _output(runner: Runner) -> dict[str, str]:
    """Return an error's details. A run from before the service was replaced is not shown."""
    run = runner.run
    is_current = run and not runner.refusal and runner.is_of_service(run)
    return {"output": last_words(run.spool) if run and is_current else ""}
