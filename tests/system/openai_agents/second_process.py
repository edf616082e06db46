"""Goes on with the session whose state is on stdin, and prints what its one tool call gave."""

import json
import sys

from agents import RunConfig, Runner
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.testing import ScriptedModel, assistant_message

from pinfold.integrations.openai_agents import PinfoldSandboxClient
from tests.system.openai_agents.helpers import command, tool_outputs

client = PinfoldSandboxClient()
state = client.deserialize_session_state(json.load(sys.stdin))
model = ScriptedModel([command(sys.argv[1]), [assistant_message("done")]])
result = Runner.run_sync(
    SandboxAgent(name="coder", model=model, capabilities=[Shell()]),
    "Go on.",
    run_config=RunConfig(
        sandbox=SandboxRunConfig(client=client, session_state=state), tracing_disabled=True
    ),
)
print(*tool_outputs(result.to_input_list()))
