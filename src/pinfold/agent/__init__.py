"""This is a coding agent that survives crashes. Only its tool calls go to a workspace.

    run = Run.create("Fix the failing test", WorkspaceState("pinfold", source=Source(url)))
    report = await run.drive()

Its loop, keys and history stay on this machine. docs/guides/agent.md has the rest.
"""

from importlib.util import find_spec

from pinfold.agent.approvals.policy import Approvals
from pinfold.agent.runs.run import Report, Run
from pinfold.agent.runs.steps import Rewind, Step
from pinfold.agent.settings import Settings
from pinfold.model.errors import InvalidRequestError

# These slow imports happen only once a run is driven, so check now that they are installed.
if not all(map(find_spec, ("pydantic_ai", "yaml", "tree_sitter_bash"))):
    from pinfold.model.extras import how_to_install

    raise InvalidRequestError(f"The agent needs more packages. {how_to_install('agent')}")

__all__ = ["Approvals", "Report", "Rewind", "Run", "Settings", "Step"]
