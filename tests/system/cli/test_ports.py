import signal
import socket

import httpx
import pytest

import pinfold
from tests.support.server import TINY
from tests.system.sdk.peers import WEB_SERVER, exchange, tcp_server


def visit(url):
    return httpx.get(url.decode().strip(), follow_redirects=True, trust_env=False)


def test_previews(cli, client, unique):
    created = cli("create", unique, "--image", TINY, "--port", "80", "--private-previews")
    sandbox = pinfold.Sandbox.get(unique, client=client)
    try:
        assert created.stdout.decode() == f"{unique}\n"
        assert created.stderr.startswith(b"pinfold: Port 80 is at http://")
        sandbox.run(WEB_SERVER, shell=True, check=True)
        url = cli("preview", unique, "3000").stdout
        assert visit(url).text == "hello\n"
        assert visit(url.partition(b"?")[0]).status_code == 401
        assert sorted(each["port"] for each in cli.json("preview", unique)) == [80, 3000]
    finally:
        sandbox.delete()


def test_run_has_a_preview_while_it_lasts(cli):
    script = f"{WEB_SERVER}; echo ready; cat"
    process = cli.spawn("run", "--image", TINY, "--port", "3000", "sh", "-c", script)
    url = process.stderr.readline().split()[-1]
    assert process.stdout.readline() == b"ready\n"
    assert visit(url).text == "hello\n"
    assert process.communicate() == (b"", b"")


def test_port_forward(cli, client):
    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox:
        sandbox.run(tcp_server(7000, "wc -c"), shell=True, check=True)
        process = cli.spawn("port-forward", sandbox.name, "0:7000", "0:7001")
        served, closed = (process.stdout.readline().decode().split()[0].split(":") for _ in "12")
        assert served[0] == "127.0.0.1"
        assert exchange(served, b"abc") == b"3\n"
        with pytest.raises(ConnectionResetError), socket.create_connection(closed) as peer:
            peer.recv(1)
        assert b"7001" in process.stderr.readline()
        assert "in use" in cli.error("port-forward", sandbox.name, f"{served[1]}:7000")
        assert "LOCAL:PORT" in cli.error("port-forward", sandbox.name, "70000", exits=2)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == ((b"", b""), 130)
