"""A service's definition is a request with the image's defaults filled in, within limits."""

import dataclasses
import json
import posixpath
import re
import signal
from collections.abc import Sequence

from pinfold.model.errors import ConflictError, InvalidRequestError, TooLargeError
from pinfold.model.machine.images import Image
from pinfold.model.sequence import next_in_sequence
from pinfold.model.services import Service
from pinfold.model.units import KIB, format_size

MAX_SERVICES = 16
MAX_OF_USERS_TOKENS = 8
"""The most services that one user's tokens may add, so that room is left for the others."""
MAX_DEFINITION_BYTES = 64 * KIB


@dataclasses.dataclass(frozen=True, slots=True)
class ServiceRequest:
    """A request is a service as it was asked for. If its `argv` is empty, the image gives it."""

    service: Service
    stop_signal: str | None = None
    """A signal's name or number, or None for the default."""
    picks_port: bool = False
    """Whether the image's program gets the port that it is known to listen on, if there is one."""


def define(
    request: ServiceRequest, image: Image, others: Sequence[Service], ports: Sequence[int] = ()
) -> Service:
    """Complete a request, and check it against the sandbox's `others`.

    `ports` are those that were given a preview in the same breath.
    """
    service, config = request.service, image.config
    if not (argv := service.argv or config.command):
        raise InvalidRequestError(
            "command: the image has no ENTRYPOINT or CMD. Give the service a command."
        )
    port = service.port
    if request.picks_port and not service.argv:
        port = _port_of(image, ports, taken=[each.port for each in others])
    # An image's STOPSIGNAL is meant for its own program. Another might dump core on it.
    programs = {posixpath.basename(words[0]) for words in (config.entrypoint, config.cmd) if words}
    if request.stop_signal is not None:
        stop_signal = signal_number(request.stop_signal, "stopSignal")
    elif config.stop_signal and posixpath.basename(argv[0]) in programs:
        stop_signal = signal_number(config.stop_signal, "The image's STOPSIGNAL")
    else:
        stop_signal = service.stop_signal
    service = dataclasses.replace(
        service, argv=argv, port=port, stop_signal=stop_signal, sequence=next_in_sequence()
    )
    _check(service, others)
    return service


def define_all(
    requests: Sequence[ServiceRequest], image: Image, ports: Sequence[int]
) -> tuple[Service, ...]:
    """Define the services of a new sandbox, whose `ports` get a preview."""
    defined: list[Service] = []
    for request in requests:
        if any(each.name == request.service.name for each in defined):
            raise InvalidRequestError(f"services: two are named {request.service.name!r}.")
        defined.append(define(request, image, defined, ports))
    return tuple(defined)


def signal_number(text: str, field: str) -> int:
    """Read a signal as Docker does: `SIGINT`, `int`, `2` or `RTMIN+3`."""
    name = "SIG" + text.upper().removeprefix("SIG")
    number = 0
    if re.fullmatch("[0-9]{1,2}", text):
        number = int(text)
    elif match := re.fullmatch("(SIGRTMIN|SIGRTMAX)([+-][0-9]{1,2})", name):
        number = signal.Signals[match[1]] + int(match[2])
    elif name in signal.Signals.__members__:
        number = signal.Signals[name].value
    if not 1 <= number <= signal.SIGRTMAX:
        raise InvalidRequestError(f"{field}: {text[:20]!r} is no signal. Give one such as INT.")
    return number


def _port_of(image: Image, ports: Sequence[int], taken: Sequence[int | None]) -> int | None:
    """Return the port that the image's program listens on, if only one comes into question."""
    stated = (re.fullmatch("([0-9]{1,5})(/tcp)?", each) for each in image.config.exposed_ports)
    exposed = {int(match[1]) for match in stated if match and 0 < int(match[1]) < 1 << 16}
    for candidates in (exposed.intersection(ports), set(ports), exposed):
        if len(free := candidates.difference(taken)) == 1:
            return free.pop()
    return None


def _check(service: Service, others: Sequence[Service]) -> None:
    if len(json.dumps([service.argv, service.cwd, dict(service.env)])) > MAX_DEFINITION_BYTES:
        raise TooLargeError(
            f"The service's command and variables are over {format_size(MAX_DEFINITION_BYTES)}. "
            "Put them in a script."
        )
    if len(others) >= MAX_SERVICES:
        raise InvalidRequestError(
            f"The sandbox has {MAX_SERVICES} services, which is the most. Remove one."
        )
    theirs = sum(each.confined and each.user == service.user for each in others)
    if service.confined and theirs >= MAX_OF_USERS_TOKENS:
        raise InvalidRequestError(
            f"The user has added {MAX_OF_USERS_TOKENS} services, which is the most. Remove one."
        )
    if rival := next((each for each in others if service.port and each.port == service.port), None):
        raise ConflictError(
            f"port: the service {rival.name!r} has {service.port}. Remove it, or pick another.",
            code="port_taken",
        )
