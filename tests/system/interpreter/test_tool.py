"""The tool gives a model the text and the pictures, through the agent and over MCP."""

import base64
import io
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters
from PIL import Image

from pinfold.workspace import WorkspaceOptions, WorkspaceState, connect
from pinfold.workspace.tools import TOOLS, ToolCall, ToolError, attachments_of
from tests.support.fixtures.agent import agent_home as agent_home
from tests.support.fixtures.agent import sandboxed as sandboxed
from tests.support.models import Call, Reply
from tests.support.pictures import PLOT, drawn, has_bars
from tests.support.server import TINY, scaled

pytestmark = [pytest.mark.anyio, pytest.mark.microvm]

CELL = {"code": PLOT, "timeout": scaled(120, microvm=1000)}


@pytest.fixture
async def workspace(shared, client):
    state = WorkspaceState("pinfold", name=shared.name)
    async with await connect(state, WorkspaceOptions(backend={"client": client})) as workspace:
        yield workspace


def run_code(workspace, code, key=None, **options):
    return TOOLS["run_code"].function(ToolCall(workspace, key), code, **options)


def test_the_agents_model_sees_a_plot_and_its_table(sandboxed):
    replies = Reply("", Call("run_code", **CELL)), Reply("Done.")
    model = {"model": "anthropic:claude-sonnet-5-5", "base_url": sandboxed.model.url}
    sandboxed.run(*replies, state=WorkspaceState("pinfold"), **model)
    [plot] = sandboxed.model.requests[-1].attachments
    assert has_bars(plot.image)
    assert "Tue     5\n[Picture 1, of " in sandboxed.results[-1]


async def test_so_does_a_client_of_mcp(server, sandbox):
    parameters = StdioServerParameters(
        command=sys.executable,
        args=["-m", "pinfold", "mcp", "--sandbox", sandbox.name],
        env={"PINFOLD_URL": server.url, "PINFOLD_TOKEN": server.token},
    )
    async with Client(parameters) as model:
        text, *plots = (await model.call_tool("run_code", CELL)).content
    assert text.text.startswith("[This ran in a new kernel")
    assert "Tue     5" in text.text
    [plot] = plots
    assert has_bars(Image.open(io.BytesIO(base64.b64decode(plot.data))))


async def test_a_repeated_call_runs_once_and_a_cancelled_one_keeps_the_state(workspace):
    for _ in range(2):
        assert await run_code(workspace, "n = 1", "set", restart=True) == "Done, with no output."
        assert await run_code(workspace, "n += 1; n", "add") == "results:\n2"

    async def spin():
        with pytest.raises(ToolError, match="Killed"):
            await run_code(workspace, "open('began', 'w')\nwhile True: pass", "spin")

    async with anyio.create_task_group() as calls:
        calls.start_soon(spin)
        await workspace.exec("until [ -e began ]; do sleep .05; done")
        await workspace.cancel("spin")
    assert (await run_code(workspace, "while True: pass", timeout=1)).startswith("Timed out")
    said = await run_code(workspace, "print(n); n / 0")
    assert said.startswith("stdout:\n2\nerror:\n")
    assert said.endswith("ZeroDivisionError: division by zero")


async def test_text_and_pictures_are_bounded_and_checked(workspace):
    whole, damaged = (base64.b64encode(each).decode() for each in (drawn(), drawn()[:-20]))
    said = await run_code(
        workspace,
        f"""
print("x" * 10**6)
for png in [{damaged!r}] + [{whole!r}] * 11: display({{"image/png": png}}, raw=True)
display({{"image/png": "A" * 2**23}}, raw=True)
"y" * 10**6""",
    )
    assert [each.data for each in attachments_of(said)] == [drawn()] * 10
    assert len(said) < 51_000
    for words in (
        "975001 characters omitted",
        "damaged",
        "one call shows 10",
        "1 results are left",
    ):
        assert words in said
    assert "exited with 3. Its variables" in await run_code(workspace, "import os; os._exit(3)")


async def test_a_model_is_told_that_there_is_no_python(create, client):
    state = WorkspaceState("pinfold", name=create(image=TINY).name)
    async with await connect(state, WorkspaceOptions(backend={"client": client})) as workspace:
        with pytest.raises(ToolError, match="needs python3"):
            await run_code(workspace, "1")
