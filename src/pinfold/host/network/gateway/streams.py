"""Waiting on bare non-blocking sockets, which stay free to be peeked at, spliced or handed on."""

import asyncio
import errno
import os
import socket

from pinfold.host.network.buffers import LEAST_WINDOW
from pinfold.host.network.patterns import Address
from pinfold.host.network.wiring import RESET_ON_CLOSE, open_narrowly

_END_ON_CLOSE = bytes(len(RESET_ON_CLOSE))
_KEEPALIVE_S = 60


async def readable(*sockets: socket.socket) -> socket.socket:
    """The first to have data, an end or an error."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[socket.socket] = loop.create_future()
    for each in sockets:
        loop.add_reader(each.fileno(), _settle, ready, each)
    try:
        return await ready
    finally:
        for each in sockets:
            loop.remove_reader(each.fileno())


async def writable(stream: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[socket.socket] = loop.create_future()
    loop.add_writer(stream.fileno(), _settle, ready, stream)
    try:
        await ready
    finally:
        loop.remove_writer(stream.fileno())


async def connect(address: Address, port: int) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    stream = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        stream.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        # The sandbox's own keepalives end at the gateway, and would not hold a NAT entry open.
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        stream.setsockopt(socket.SOL_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        open_narrowly(stream, LEAST_WINDOW)
        code = stream.connect_ex((str(address), port))
        if code == errno.EINPROGRESS:
            await writable(stream)
            code = stream.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        stream.close()
        raise
    return stream


async def receive(stream: socket.socket, most: int) -> bytes:
    while True:
        try:
            return stream.recv(most)
        except BlockingIOError:
            await readable(stream)


async def send_all(stream: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[stream.send(rest) :]
        except BlockingIOError:
            await writable(stream)


async def peek_beyond(stream: socket.socket, seen: int, most: int) -> bytes:
    """What is waiting, once it is more than `seen` bytes. Anything less means that is all."""
    try:
        data = stream.recv(most, socket.MSG_PEEK)
        if len(data) > seen or seen >= most or not data:
            return data
    except BlockingIOError:
        pass
    # What was peeked at keeps the socket readable, unless the mark is put past it.
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, seen + 1)
    try:
        await readable(stream)
    finally:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return stream.recv(most, socket.MSG_PEEK)


def reset_on_close(stream: socket.socket, reset: bool) -> None:
    linger = RESET_ON_CLOSE if reset else _END_ON_CLOSE
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def _settle(ready: asyncio.Future[socket.socket], stream: socket.socket) -> None:
    if not ready.done():
        ready.set_result(stream)
