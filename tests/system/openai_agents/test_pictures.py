import base64

import pytest
from agents import RunConfig, Runner
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Filesystem
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

from tests.support.pictures import drawn
from tests.system.openai_agents.helpers import tool_outputs


@pytest.mark.anyio
async def test_the_model_sees_a_picture_with_the_sdks_own_tool(client, tmp_path):
    view = function_call("view_image", {"path": "a.png"}, call_id="view")
    agent = SandboxAgent(
        name="viewer",
        model=ScriptedModel([[view], [assistant_message("done")]]),
        capabilities=[Filesystem()],
        default_manifest=Manifest(entries={"a.png": File(content=drawn())}),
    )
    sandbox = SandboxRunConfig(client=client, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    result = await Runner.run(agent, "Look.", run_config=config)
    [[image]] = tool_outputs(result.to_input_list())
    assert image["image_url"] == f"data:image/png;base64,{base64.b64encode(drawn()).decode()}"
