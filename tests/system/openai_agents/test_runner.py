import json
import re
import sys

import anyio
import pytest
from agents import RunConfig, Runner, RunState, function_tool
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import pinfold
from tests.support.checkout import CHECKOUT
from tests.system.openai_agents.helpers import command, names, sh, tool_outputs

pytestmark = pytest.mark.anyio

DONE = [assistant_message("done")]


def coder(*steps, **options):
    return SandboxAgent(name="coder", model=ScriptedModel(steps), capabilities=[Shell()], **options)


def config(**sandbox):
    return RunConfig(sandbox=SandboxRunConfig(**sandbox), tracing_disabled=True)


async def python(*arguments, **options):
    done = await anyio.run_process(
        [sys.executable, *arguments], cwd=CHECKOUT, check=False, **options
    )
    return done.stdout.decode() + done.stderr.decode()


async def test_the_model_types_into_a_terminal_as_its_user(client, sdk_client, tmp_path):
    before = names(sdk_client)

    def reply(call):
        number = re.search(r"session ID (\d+)", tool_outputs(call.input)[-1])[1]
        typed = {"session_id": int(number), "chars": "Zoë\n", "yield_time_ms": 30_000}
        return [function_call("write_stdin", typed, call_id="typed")]

    ask = b'test -t 0 && read name && echo "$(id -un) greets $name" | tee greeting'
    agent = coder(
        command("sh ask.sh", tty=True, yield_time_ms=0),
        ModelStep.respond(reply),
        command("node --version && python --version"),
        DONE,
        run_as="ann",
        default_manifest=Manifest(entries={"ask.sh": File(content=ask)}),
    )
    settings = config(client=client, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    result = await Runner.run(agent, "Greet.", run_config=settings)
    _, greeted, tools = tool_outputs(result.to_input_list())
    assert "ann greets Zoë" in greeted
    assert "exited with code 0" in greeted
    assert "exited with code 0" in tools
    assert names(sdk_client) == before


@pytest.mark.slow
async def test_a_run_that_waits_for_approval_gets_its_files_back(client, tmp_path):
    @function_tool(needs_approval=True)
    def publish() -> str:
        return "published"

    agent = coder(
        command("echo $WORD > draft"),
        [function_call("publish", {}, call_id="publish")],
        command("cat draft; echo $WORD"),
        DONE,
        tools=[publish],
    )
    settings = config(
        client=client,
        options={"env": {"WORD": "plover"}},
        snapshot=LocalSnapshotSpec(base_path=tmp_path),
    )
    paused = (await Runner.run(agent, "Write.", run_config=settings)).to_state().to_string()
    assert "plover" not in paused
    state = await RunState.from_string(agent, paused)
    state.approve(state.get_interruptions()[0])
    result = await Runner.run(agent, state, run_config=settings)
    assert tool_outputs(result.to_input_list())[-1].endswith("plover\nplover\n")


@pytest.mark.slow
async def test_another_process_resumes_from_serialized_state(client, server):
    session = await client.create()
    await Runner.run(
        coder(command("echo 42 > answer"), DONE), "Go.", run_config=config(session=session)
    )
    hostname = await sh(session, "hostname")
    await session.aclose()
    state = json.dumps(client.serialize_session_state(session.state)).encode()
    module = "tests.system.openai_agents.second_process"
    output = await python("-m", module, "cat answer; hostname", input=state, env=server.env)
    assert output.endswith(f"42\n{hostname}\n\n"), output
    with pytest.raises(pinfold.NotFoundError):
        await session.sandbox.refresh()


@pytest.mark.slow
async def test_the_example(server):
    output = await python("examples/openai_agents_sandbox.py", env=server.env)
    assert output == "The range ended one short.\n5050\n"


async def test_without_the_extra_the_import_says_what_to_install():
    code = "import sys; sys.modules['agents'] = None; import pinfold.integrations.openai_agents"
    assert "Add the extra `openai-agents`" in await python("-c", code)
