import asyncio
import contextlib
import inspect

import pytest

from tests.support.upstreams import Listener, Upstream, echo, server_context
from tests.unit.host.network.broker.rig import CA, HOST, INJECT, Rig


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """uvloop swallows the exception with which pytest-timeout would end a hung test."""
    test = pyfuncitem.obj

    async def bounded(**arguments):
        async with asyncio.timeout((pyfuncitem.config.getoption("timeout") or 240) / 2):
            await test(**arguments)

    if inspect.iscoroutinefunction(test):
        pyfuncitem.obj = bounded
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(params=["1.1", "2"], ids=["client1", "client2"])
def front(request):
    return request.param


@pytest.fixture(params=["1.1", "2"], ids=["server1", "server2"])
def back(request):
    return request.param


@pytest.fixture
async def start(tmp_path):
    """Starts a broker before `app`, before a server that sends `canned`, or before `upstream`."""
    ca_path = tmp_path / "ca.pem"
    ca_path.write_text(CA)
    async with contextlib.AsyncExitStack() as stack:

        async def start(
            app=echo, rules=(INJECT,), *, back="1.1", tls=True, canned=None, upstream=None
        ):
            async def answer(reader, writer):
                await reader.readuntil(b"\r\n\r\n")
                writer.write(canned.encode("latin-1"))

            context = server_context(HOST, ["h2" if back == "2" else "http/1.1"]) if tls else None
            upstream = upstream or (Listener(answer, context) if canned else Upstream(app, context))
            await stack.enter_async_context(upstream)
            return await stack.enter_async_context(Rig(upstream, rules, tls=tls, ca_path=ca_path))

        yield start
