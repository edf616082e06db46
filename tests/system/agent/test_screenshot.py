"""A model looks at the page that it serves and at a plot, as the agent and over MCP."""

import base64
import io
import os
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters
from PIL import Image

from tests.support.agent_scenario import bash
from tests.support.cli import Cli
from tests.support.models import Call, Reply, ScriptedModel, in_order
from tests.support.pictures import PLOT, has_bars

PAGE = '<body style="background: teal"><h1>Made by the agent</h1>'
INSTALL = "sudo apt-get update && sudo apt-get install -y --no-install-recommends chromium"
CHROMIUM = "chromium --headless --no-sandbox --disable-background-networking --window-size=800,600"
URL = "http://localhost:3000/"


def is_the_page(image):
    return image.size == (800, 600) and image.convert("RGB").getpixel((400, 300)) == (0, 128, 128)


async def look_over_mcp(env):
    arguments = ["-m", "pinfold", "mcp", "--sandbox", "dev"]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=env)
    async with Client(server) as model:
        serve = {"command": "python3 -m http.server -b 127.0.0.1 3001", "detached": True}
        await model.call_tool("bash", serve)
        await model.call_tool("bash", {"command": f"{CHROMIUM} --screenshot=b.png {URL[:-2]}1/"})
        calls = {"read": {"file_path": "b.png"}, "run_code": {"code": PLOT}}
        blocks = [(await model.call_tool(*call)).content[-1] for call in calls.items()]
    return [Image.open(io.BytesIO(base64.b64decode(block.data))) for block in blocks]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.container_only("it is slow")
def test_the_model_receives_a_screenshot_of_its_dev_server_and_a_plot(start_server):
    server = start_server("[network]", image=False)  # It must reach apt's mirror.
    server.cli("setup")
    server.cli("create", "dev", "--allow", "apt", "--timeout", "30m")
    env = {"PINFOLD_URL": server.url, "PINFOLD_TOKEN": server.token}
    script = in_order(
        Reply("", Call("write", file_path="index.html", content=PAGE)),
        bash("python3 -m http.server -b 127.0.0.1 3000", detached=True),
        bash(INSTALL, timeout=1500),
        bash(f"{CHROMIUM} --screenshot=page.png {URL} && {CHROMIUM} --print-to-pdf=page.pdf {URL}"),
        Reply("", Call("run_code", code=PLOT)),
        Reply("", Call("read", file_path="page.png"), Call("read", file_path="page.pdf")),
        Reply("It is teal."),
    )
    with ScriptedModel(script) as model:
        flags = ("--sandbox", "dev", "--yes", "--idle-timeout", "0s", "--base-url", model.url)
        cli = Cli(os.environ | env)
        said = cli("agent", "run", "Look.", "--model", "anthropic:claude-sonnet-5-5", *flags)
    request = model.requests[-1]
    assert len(request.attachments) == 3, request.results
    plot, screenshot, printed = request.attachments
    assert has_bars(plot.image)
    assert is_the_page(screenshot.image)
    assert "Made by the agent" in printed.pages[0].extract_text()
    assert "Made by the agent" in request.results[-1]
    assert "page.pdf is a PDF" in said.stdout.decode()

    screenshot, plot = anyio.run(look_over_mcp, env)
    assert is_the_page(screenshot)
    assert has_bars(plot)
