"""The sync client's own HTTP, against what proxies may make of an answer, and over TLS."""

import contextlib
import socket
import threading

import pytest

import pinfold
from pinfold.sdk.transport.backends.blocking import BlockingBackend, finish
from pinfold.sdk.transport.backends.contract import Request
from pinfold.sdk.transport.backends.http1 import (
    BadResponseError,
    IncomingResponse,
    WatchedSocket,
    send_request,
)
from pinfold.sdk.transport.backends.origin import Origin, tls_context
from tests.support.network import Authority
from tests.support.relay import answer

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def read(sent):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.sendall(sent)
        with contextlib.closing(IncomingResponse(WatchedSocket(ours, None, None))) as response:
            return b"".join(iter(lambda: response.read_some(2), b"")), response.keeps_alive


@pytest.mark.parametrize(
    ("sent", "keeps_alive"),
    [
        (OK + b"content-LENGTH:3\r\n\r\nabc", True),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"Content-Length: 3\r\n\r\nabc", True),
        (CHUNKED + b"1;note=x\r\na\r\n02\r\nbc\r\n0\r\nTrailer: x\r\n\r\n", True),
        (OK + b"Connection: Close\r\nContent-Length: 3\r\n\r\nabc", False),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\nabc", False),
        (OK + b"\r\nabc", False),
    ],
)
def test_each_way_to_frame_a_body(sent, keeps_alive):
    assert read(sent) == (b"abc", keeps_alive)


@pytest.mark.parametrize("whole", [CHUNKED + b"3\r\nabc\r\n0\r\n\r\n", answer(200, b"abc")])
def test_an_answer_that_is_cut_anywhere_is_not_taken_for_whole(whole):
    for length in range(len(whole)):
        with pytest.raises(BadResponseError):
            read(whole[:length])


@pytest.mark.parametrize(
    "sent",
    [
        b"SSH-2.0\r\n\r\n",
        OK + b"Content-Length: -1\r\n\r\n",
        OK + b"Transfer-Encoding: gzip\r\n\r\n",
        OK + b"A: b\r\n" * 101 + b"\r\n",
        OK + b"A: " + b"b" * 70_000 + b"\r\n\r\n",
        CHUNKED + b"0x1\r\na\r\n0\r\n\r\n",
        CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
    ],
    ids=range(7),
)
def test_a_malformed_answer_is_refused(sent):
    with pytest.raises(BadResponseError):
        read(sent)


@pytest.mark.parametrize(("target", "value"), [("/a b", "x"), ("/\n", "x"), ("/", "x\r\nB: c")])
def test_nothing_can_add_a_line_to_a_request(target, value):
    with socket.socket() as unconnected, pytest.raises(ValueError, match="does not allow"):
        send_request(unconnected, "GET", target, {"A": value}, None)


@pytest.mark.parametrize("trusted", [True, False])
def test_https_goes_through_a_proxys_tunnel_and_checks_the_certificate(
    trusted, tmp_path, monkeypatch, request
):
    authority, heard = Authority(tmp_path), []

    def proxy_and_server():
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            heard.append(peer.recv(4096))
            peer.sendall(OK + b"\r\n")
            with authority.accept(peer) as secured:
                heard.append(secured.recv(4096))
                secured.sendall(answer(200, b'{"images": []}'))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("https_proxy", f"http://me:pw@127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "localhost")
        if trusted:
            monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
        tls_context.cache_clear()
        request.addfinalizer(tls_context.cache_clear)
        (thread := threading.Thread(target=proxy_and_server, daemon=True)).start()
        client = pinfold.Client(url="https://pinfold.invalid", token="hunter2")
        if trusted:
            assert pinfold.Images.list(client=client) == []
        else:
            with pytest.raises(pinfold.UnavailableError, match="certificate"):
                pinfold.Images.list(client=client)
        thread.join()
    tunnel, *inside = heard
    assert tunnel.startswith(b"CONNECT pinfold.invalid:443 ")
    assert b"Basic bWU6cHc=" in tunnel
    assert b"hunter2" not in tunnel
    assert [b"Host: pinfold.invalid\r\n" in each for each in inside] == [True] * trusted


def test_a_refusal_is_read_though_the_server_hung_up_on_the_body(tmp_path, monkeypatch, request):
    """Over TLS, where writing then fails with another error than on a bare socket."""
    authority = Authority(tmp_path)

    def refuse():
        with listener.accept()[0] as peer, authority.accept(peer) as secured:
            secured.recv(4096)
            secured.sendall(answer(413, b"too large"))

    def body():
        thread.join()
        yield from [bytes(1 << 20)] * 64

    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    tls_context.cache_clear()
    request.addfinalizer(tls_context.cache_clear)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=refuse, daemon=True)).start()
        origin = Origin("https", "localhost", listener.getsockname()[1])
        response = finish(BlockingBackend().send(origin, Request("POST", "/", {}, body(), 30)))
    assert (response.status, finish(response.receive_some())) == (413, b"too large")
    finish(response.close())
