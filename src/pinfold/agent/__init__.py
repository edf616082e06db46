"""A durable coding agent. Its loop, keys and history stay here; only tool calls go to a workspace.

    run = Run.create("Fix the failing test", WorkspaceState("pinfold", source=Source(url)))
    report = await run.drive()

docs/agent.md has the rest.
"""

from pinfold.model.errors import InvalidRequestError

try:
    from pinfold.agent.approvals import Approvals
    from pinfold.agent.runs.run import Report, Run
    from pinfold.agent.runs.settings import Settings
except ModuleNotFoundError as error:
    from pinfold.model.extras import how_to_install

    raise InvalidRequestError(
        f"The agent needs more packages, such as {error.name}. {how_to_install('agent')}"
    ) from error

__all__ = ["Approvals", "Report", "Run", "Settings"]
