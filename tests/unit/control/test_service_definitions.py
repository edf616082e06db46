"""What a service takes from its image, and how its restarts are paced."""

import pytest

from pinfold.control.services.definitions import ServiceRequest, define, define_all, signal_number
from pinfold.control.services.runner import backoff_s
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.machine.images import Image
from pinfold.model.services import Service

OWN_PROGRAM = ServiceRequest(Service("main", ()), picks_port=True)


def image(*ports):
    config = ImageConfig(
        entrypoint=("entry.sh",), cmd=("postgres",), exposed_ports=ports, stop_signal="SIGINT"
    )
    return Image("sha256:0", "root", {}, "/", 0, config)


@pytest.mark.parametrize(
    ("exposed", "previews", "port"),
    [
        (("5432/tcp", "53/udp"), (), 5432),
        (("80/tcp", "443/tcp"), (), None),
        (("80/tcp", "443/tcp"), (80, 9000), 80),
        (("80/tcp",), (8080,), 8080),
        (("99999/tcp", "1-9/tcp"), (), None),
    ],
)
def test_the_images_program_gets_a_port_only_if_one_comes_into_question(exposed, previews, port):
    assert define(OWN_PROGRAM, image(*exposed), [], previews).port == port


@pytest.mark.parametrize(("program", "number"), [("/bin/postgres", 2), ("entry.sh", 2), ("sh", 15)])
def test_the_images_stop_signal_is_for_its_own_program(program, number):
    request = ServiceRequest(Service("db", (program,)), picks_port=True)
    defined = define(request, image("5432/tcp"), [])
    assert (defined.stop_signal, defined.port) == (number, None)


def test_a_signal_is_read_as_docker_reads_it():
    texts = ("SIGQUIT", "int", "9", "SIGRTMIN+3", "RTMAX-1")
    assert [signal_number(each, "x") for each in texts] == [3, 2, 9, 37, 63]
    for bad in ("", "0", "65", "-1", "SIG", "RTMAX+1", "_DFL"):
        with pytest.raises(InvalidRequestError, match="no signal"):
            signal_number(bad, "x")


def test_a_huge_definition_and_a_repeated_name_are_refused():
    with pytest.raises(TooLargeError):
        define(ServiceRequest(Service("big", ("sh",), env={"A": "x" * 70_000})), image(), [])
    with pytest.raises(InvalidRequestError, match="two are named"):
        define_all([OWN_PROGRAM, OWN_PROGRAM], image(), ())


def test_the_backoff_doubles_up_to_half_a_minute():
    assert [backoff_s(n) for n in (1, 2, 3, 7, 8, 10**6)] == [0.25, 0.5, 1, 16, 30, 30]
