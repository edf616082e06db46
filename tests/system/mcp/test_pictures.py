"""Pictures and PDFs reach the official client, up to the largest."""

import base64
import subprocess

import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client

from pinfold import Sandbox
from tests.support.pictures import drawn, noise, pdf
from tests.support.server import PINFOLD

pytestmark = pytest.mark.anyio

TOKEN = "a-token-of-some-length"
LARGEST = noise(3_920_000)


@pytest.fixture(autouse=True)
def _lent(client):
    sandbox = Sandbox.create("lent", client=client)
    for name, data in {"a.png": LARGEST, "b.pdf": pdf(2), "c.png": drawn()[:-20]}.items():
        sandbox.files.write(name, data)


@pytest.fixture
def url(environment):
    argv = [*PINFOLD, "mcp", "--http", "0", "--sandbox", "lent"]
    env = environment | {"PINFOLD_MCP_TOKEN": TOKEN}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:
        yield process.stderr.readline().split()[-1]
        process.terminate()


async def read(model, name):
    return (await model.client.call_tool("read", {"file_path": name})).content


async def test_a_model_sees_pictures_and_pdfs(stdio):
    async with stdio("--sandbox", "lent") as model:
        text, image = await read(model, "a.png")
        assert text.text == "a.png is a picture of 2000x1960 pixels."
        assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", LARGEST)
        text, document = await read(model, "b.pdf")
        assert text.text.endswith("[Page 2]\nSheet 2")
        assert document.resource.mime_type == "application/pdf"
        assert base64.b64decode(document.resource.blob).startswith(b"%PDF-")
        assert "damaged" in await model.refused("read", file_path="c.png")


@pytest.mark.slow
async def test_the_largest_picture_passes_over_http(url, model_of):
    for mode in ("legacy", "auto"):
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60) as http,
            model_of(streamable_http_client(url, http_client=http), mode=mode) as model,
        ):
            _, image = await read(model, "a.png")
        assert base64.b64decode(image.data) == LARGEST
