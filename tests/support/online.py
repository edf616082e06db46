"""A whole server inside the made-up internet, whose sandboxes may go out."""

import contextlib
from dataclasses import replace

from pinfold.admin.home import prepare_home
from pinfold.control.network.host_network import save_host_network
from pinfold.model.egress.policy import HostNetwork
from tests.support.network import RESOLVER, Internet
from tests.support.server import Server

NETWORK = f'[network]\nresolvers = ["{RESOLVER}"]\n'


@contextlib.contextmanager
def online_server(config="", *, internet=None, **surroundings):
    """It trusts the far side's CA, and has `.internet`. `config` begins inside `[network]`.

    Reach it, and run `pinfold`, inside `server.internet.host.entered()`.
    """
    with contextlib.ExitStack() as stack:
        internet = internet or stack.enter_context(Internet())
        server = Server(NETWORK + config)
        server.internet = internet
        try:
            prepare_home(server.home)
            found = replace(HostNetwork(**surroundings), extra_cas=(internet.ca.pem,))
            save_host_network(server.home, found)
            with internet.host.entered():
                server.start().add_tiny_image()
            yield server
        finally:
            with internet.host.entered():
                log = server.remove()
        assert "Traceback" not in log, log
