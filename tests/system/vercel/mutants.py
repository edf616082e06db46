"""Calls a mutated copy of the Python client with every mix of the changes that might come.

`test_later_clients.py` makes the copy, which asks `builtins.later` how to send each request.
"""

import asyncio
import base64
import builtins
import itertools
import json
import os
import ssl
import urllib.request
from pathlib import Path

import httpx2
from vercel import sandbox

TRUST = ssl.create_default_context()


async def with_httpx(url, headers):
    with httpx2.Client(verify=TRUST) as client:
        client.get(url, headers=headers)


async def with_async_httpx(url, headers):
    async with httpx2.AsyncClient(verify=TRUST) as client:
        await client.get(url, headers=headers)


async def with_http2(url, headers):
    with httpx2.Client(verify=ssl.create_default_context(), http1=False, http2=True) as client:
        client.get(httpx2.URL(url).copy_with(port=9443), headers=headers)


def open_url(url, headers):
    urllib.request.urlopen(urllib.request.Request(url, headers=headers), context=TRUST).close()


async def with_urllib(url, headers):
    open_url(url, headers)


async def without_tls(url, headers):
    open_url(url.replace("https:", "http:"), headers)


async def in_a_thread(url, headers):
    """No frame of the client's is on that thread's stack."""
    await asyncio.to_thread(open_url, url, headers)


LIBRARIES = (with_httpx, with_async_httpx, with_http2, with_urllib, without_tls, in_a_thread)
AUTHS = {
    "bearer": lambda token: {"authorization": f"Bearer {token}"},
    "basic": lambda token: {"x-login": base64.b64encode(f"client:{token}".encode()).decode()},
}
CHOICES = {
    "host": os.environ["HOSTS"].split(),
    "path": ("/v2/sandboxes/any", "/v9/things/any"),
    "library": LIBRARIES,
    "auth": AUTHS,
    "token": (os.environ["PINFOLD_TOKEN"], "real-token"),
    "named": (True, False),
}


async def outcome(host, path, library, auth, token, named):
    async def later(method, url, *, headers, **_):
        headers = (headers if named else {}) | AUTHS[auth](token)
        await library(f"https://{host}{path}?teamId=team", headers)
        raise RuntimeError("It was sent.")

    builtins.later = later
    try:
        await sandbox.get_sandbox(name="any")
    except RuntimeError as error:
        return {"mix": [host, path, library.__name__, auth, token[:4], named], "error": str(error)}


async def main():
    mixes = [dict(zip(CHOICES, mix, strict=True)) for mix in itertools.product(*CHOICES.values())]
    # With all of these at once, nothing is left to know a call by.
    unmarked = {"library": in_a_thread, "named": False, "path": "/v9/things/any"}
    unmarked["token"] = "real-token"
    outcomes = [await outcome(**mix) for mix in mixes if not unmarked.items() <= mix.items()]
    Path(os.environ["REPORT"]).write_text(json.dumps({"outcomes": outcomes}))


asyncio.run(main())
