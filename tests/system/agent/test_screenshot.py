"""The agent looks at the page that it serves."""

import os

import pytest

from tests.support.agent_scenario import bash
from tests.support.cli import Cli
from tests.support.models import Call, Reply, ScriptedModel, in_order

PAGE = '<body style="background: teal"><h1>Made by the agent</h1>'
INSTALL = "sudo apt-get update && sudo apt-get install -y --no-install-recommends chromium"
CHROMIUM = "chromium --headless --no-sandbox --disable-background-networking --window-size=800,600"
URL = "http://localhost:3000/"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.container_only("it is slow")
def test_the_model_receives_a_screenshot_of_its_dev_server(start_server):
    server = start_server("[network]", image=False)  # It must reach apt's mirror.
    server.cli("setup")
    server.cli("create", "dev", "--allow", "apt", "--timeout", "30m")
    script = in_order(
        Reply("", Call("write", file_path="index.html", content=PAGE)),
        bash("python3 -m http.server -b 127.0.0.1 3000", detached=True),
        bash(INSTALL, timeout=1500),
        bash(f"{CHROMIUM} --screenshot=page.png {URL} && {CHROMIUM} --print-to-pdf=page.pdf {URL}"),
        Reply("", Call("read", file_path="page.png"), Call("read", file_path="page.pdf")),
        Reply("It is teal."),
    )
    with ScriptedModel(script) as model:
        flags = ("--sandbox", "dev", "--yes", "--idle-timeout", "0s", "--base-url", model.url)
        cli = Cli(os.environ | {"PINFOLD_URL": server.url, "PINFOLD_TOKEN": server.token})
        said = cli("agent", "run", "Look.", "--model", "anthropic:claude-sonnet-5-5", *flags)
    request = model.requests[-1]
    assert len(request.attachments) == 2, request.results
    screenshot, printed = request.attachments
    assert screenshot.image.size == (800, 600)
    assert screenshot.image.convert("RGB").getpixel((400, 300)) == (0, 128, 128)
    assert "Made by the agent" in printed.pages[0].extract_text()
    assert "Made by the agent" in request.results[-1]
    assert "page.pdf is a PDF" in said.stdout.decode()
