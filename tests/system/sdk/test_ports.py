import hashlib
import os
import queue
import socket
import tracemalloc

import httpx
import pytest

import pinfold
from tests.support.server import TINY
from tests.system.sdk.peers import WEB_SERVER, exchange, tcp_server

pytestmark = pytest.mark.anyio


def visit(url):
    return httpx.get(url, follow_redirects=True, trust_env=False)


@pytest.fixture
def sandbox(client):
    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox:
        yield sandbox


async def test_public_and_private_previews(tiny):
    async with await tiny(ports=[3000]) as sandbox:
        await sandbox.run(WEB_SERVER, shell=True, check=True)
        public = await sandbox.url(3000)
        assert visit(public).text == "hello\n"
        with pytest.raises(pinfold.InvalidRequestError, match=r"ports=\[3000, 80\]"):
            await sandbox.url(80)
        info = await sandbox.update(private_previews=True)
        assert (info.ports, info.private_previews) == ((3000,), True)
        assert visit(public).status_code == 401
        assert visit(await sandbox.url(3000, expiration="1h")).text == "hello\n"


async def test_a_forwarded_port_is_full_duplex_and_half_closes(tiny):
    data = os.urandom(16 << 20)
    async with await tiny() as sandbox:
        for port, program in (7, "cat"), (8, "md5sum"):
            await sandbox.run(tcp_server(7000 + port, program), shell=True, check=True)
        async with sandbox.forward_port(7007) as echo, sandbox.forward_port(7008) as digest:
            assert echo.host == "127.0.0.1"
            assert exchange(echo, data) == data
            assert exchange(digest, data).split()[0].decode() == hashlib.md5(data).hexdigest()
            left_open = socket.create_connection(echo)
            left_open.sendall(b"a")
            assert left_open.recv(1) == b"a"
        with left_open, pytest.raises(ConnectionResetError):
            left_open.recv(1)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(echo)


def test_a_reader_that_stalls_costs_no_memory(sandbox):
    sandbox.run(tcp_server(7000, "cat"), shell=True, check=True)
    block, sent = bytes(1 << 20), 0
    with sandbox.forward_port(7000) as address, socket.create_connection(address, 1) as peer:
        tracemalloc.start()
        try:
            while sent < 512 << 20:
                sent += peer.send(block)
        except TimeoutError:
            pass
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert sent < 512 << 20
    assert peak < 24 << 20


def test_forwarding_reports_failures_and_follows_a_resume(sandbox, client):
    errors = queue.SimpleQueue()

    def failure():
        with pytest.raises(ConnectionResetError), socket.create_connection(address) as peer:
            peer.recv(1)
        return errors.get()

    with sandbox.forward_port(7000, on_error=errors.put) as address:
        assert "7000" in failure().message
        other = pinfold.Sandbox.get(sandbox.name, client=client)
        other.stop()
        assert isinstance(failure(), pinfold.SandboxStoppedError)
        other.run(tcp_server(7000, "cat"), shell=True, check=True)
        assert exchange(address, b"again") == b"again"
