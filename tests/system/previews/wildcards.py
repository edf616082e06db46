"""The ways in which a wildcard domain is served, on loopback and under the manual's names."""

import contextlib
import socket
import subprocess

from pinfold.host.linux.process import find_program
from tests.support.server import eventually
from tests.system.operations.from_afar import NGINX_MAIN, PREVIEW_NAMES, Issuer, from_the_manual


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wildcard(scheme, port, *, listening_on=None):
    url = f"{scheme}://{PREVIEW_NAMES}:{port}"
    return f'[previews]\nurl = "{url}"\nport = {listening_on or port}\n'


def wildcard_with_tls(port, directory):
    Issuer(directory)
    files = f'certificate = "{directory}/previews.crt"\nkey = "{directory}/previews.key"\n'
    return wildcard("https", port) + files


@contextlib.contextmanager
def wildcard_behind_nginx(port, directory):
    """Runs nginx as the manual configures it, and yields the settings for a server behind it."""
    program, inner = find_program("nginx"), free_port()
    assert program, "Run: sudo apt-get install nginx-light"
    Issuer(directory)
    site = from_the_manual("Behind a proxy", "nginx").replace("/etc/ssl/pinfold", str(directory))
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}").replace(":7467", f":{inner}")
    (directory / "pinfold.conf").write_text(site)
    (directory / "nginx.conf").write_text(NGINX_MAIN)
    argv = [program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(argv) as process:
        try:
            eventually((directory / "nginx.pid").exists)
            yield wildcard("https", port, listening_on=inner)
        finally:
            process.terminate()
