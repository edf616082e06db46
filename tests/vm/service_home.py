"""A home whose server is a systemd service, inside the machine."""

import subprocess

from pinfold.cli.operator.service import unit_name
from tests.support.server import Server


def set_up(server, *options):
    """The machine cannot build the images, which is the step after the service has started."""
    said = server.cli("setup", *options, check=False).stderr
    assert "gpg" in said, said
    return server.connect()


def as_service(home, config=""):
    home.mkdir()
    server = set_up(Server(config, home=home), "--service").add_tiny_image()
    server.unit = unit_name(home)
    return server


def shown(unit, name):
    argv = ["systemctl", "show", "--value", f"--property={name}", unit]
    return subprocess.check_output(argv, text=True).strip()
