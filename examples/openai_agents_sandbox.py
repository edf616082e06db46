"""An agent of the OpenAI Agents SDK mends a script in a Pinfold sandbox.

    pip install '.[openai-agents]'
    python examples/openai_agents_sandbox.py [MODEL]

With a MODEL it calls OpenAI, and needs OPENAI_API_KEY, which stays out of the sandbox. Without one
it follows a script, and sends nothing anywhere.
"""

import asyncio
import sys

from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

from pinfold import NetworkPolicy
from pinfold.integrations.openai_agents import PinfoldSandboxClient, PinfoldSandboxClientOptions

MANIFEST = Manifest(entries={"total.py": File(content=b"print(sum(range(1, 100)))\n")})
TASK = "total.py should add the numbers from 1 to 100. Mend it."


def scripted_model() -> ScriptedModel:
    mend = function_call("exec_command", {"cmd": "sed -i s/100/101/ total.py"}, call_id="mend")
    return ScriptedModel([[mend], [assistant_message("The range ended one short.")]])


async def main() -> None:
    agent = SandboxAgent(
        name="Mender",
        model=sys.argv[1] if sys.argv[1:] else scripted_model(),
        capabilities=[Shell()],
    )
    options = PinfoldSandboxClientOptions(memory="1G", network=NetworkPolicy.deny_all())
    client = PinfoldSandboxClient(options)
    # The runner can make and delete a session itself. This one is ours, to check the work after.
    session = await client.create(manifest=MANIFEST)
    try:
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        print((await Runner.run(agent, TASK, run_config=config)).final_output)
        print((await session.exec("python total.py")).stdout.decode(), end="")
    finally:
        await client.delete(session)


if __name__ == "__main__":
    asyncio.run(main())
