"""Tags and names mark the sandboxes of panes and agent runs, which may hold the only copy of work.

The marks are on the sandbox, so that any machine can read them. The dashboard's `lib/work.js` reads
the same ones.
"""

import re
from collections.abc import Mapping

PANE_TAG = "pane"
"""The tag that marks a pane's sandbox. Its value is the pane's format."""
UNFINISHED_PANE_TAG = "pane-starting"
_RUN_SANDBOX = re.compile("agent-([0-9a-f]{8})")


def run_sandbox_name(run_id: str) -> str:
    """Return the name of the sandbox that is made for a run."""
    return f"agent-{run_id}"


def run_id_of(sandbox_name: str) -> str | None:
    """Return the id of the run that a sandbox of this name was made for, or None."""
    found = _RUN_SANDBOX.fullmatch(sandbox_name)
    return found[1] if found else None


def may_hold_work(sandbox_name: str, tags: Mapping[str, str]) -> bool:
    """Tell whether an agent may have worked in the sandbox.

    A pane whose set-up has not finished has run no agent.
    """
    if PANE_TAG in tags:
        return UNFINISHED_PANE_TAG not in tags
    return run_id_of(sandbox_name) is not None
