"""The agent fixes a bug in a sandbox that has no network, and this program checks its work.

    ANTHROPIC_API_KEY=... python examples/agent_fixes_a_test.py

OPENAI_API_KEY or GOOGLE_API_KEY will do as well. The key stays in this process.
"""

import asyncio

from pinfold import AsyncSandbox, NetworkPolicy
from pinfold.agent import Run, Settings
from pinfold.workspace import WorkspaceState

CODE = "def add(a, b):\n    return a - b\n"
TEST = "from calc import add\nassert add(2, 2) == 4\n"


async def main() -> None:
    async with await AsyncSandbox.create(network=NetworkPolicy.deny_all()) as sandbox:
        await sandbox.files.write("calc.py", CODE)
        await sandbox.files.write("test_calc.py", TEST)

        run = Run.create(
            "Make test_calc.py pass, without changing it.",
            WorkspaceState("pinfold", sandbox.name),
            Settings(unattended=True, max_steps=20),
        )
        report = await run.drive()
        print(
            f"{report.status} after {report.usage['steps']} steps: {report.reason or report.text!r}"
        )

        test = await sandbox.run(["python3", "-B", "test_calc.py"])
        print("The test passes." if test.exit_code == 0 else "The test still fails.")


asyncio.run(main())
